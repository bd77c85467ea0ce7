/* What a request's headers, query and body ask for. Failures go to the inquiry's call.err. */
#ifndef RUMOR_COORDINATOR_HTTP_REQUEST_H
#define RUMOR_COORDINATOR_HTTP_REQUEST_H

#include "coordinator/http/inquiry.h"

/* NULL when absent. */
const char *rumor_request_header(const rumor_inquiry *inquiry, const char *name);
/* Its Content-Length, or 0. */
size_t rumor_request_stated_size(const rumor_inquiry *inquiry);

/* Everything that can be decided before the body: route, permission, formats and size. For a route
 * without a body this makes call.request. */
rumor_status rumor_request_admit(rumor_inquiry *inquiry, const char *verb, const char *path);

/* Make call.request from the body. Any thread may do this. */
rumor_status rumor_request_decode(rumor_inquiry *inquiry);

#endif
