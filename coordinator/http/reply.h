/* Sending an inquiry's reply: its status, its headers and its line in the log. */
#ifndef RUMOR_COORDINATOR_HTTP_REPLY_H
#define RUMOR_COORDINATOR_HTTP_REPLY_H

#include "coordinator/http/inquiry.h"

/* The error in call.err if there is one; else `reply`, or the page of a route with no method. */
enum MHD_Result rumor_reply_send(rumor_inquiry *inquiry, const char *verb, const char *path);

#endif
