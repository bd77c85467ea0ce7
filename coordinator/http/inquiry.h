/* One request from its headers to its reply. Everything here happens on the loop. */
#ifndef RUMOR_COORDINATOR_HTTP_INQUIRY_H
#define RUMOR_COORDINATOR_HTTP_INQUIRY_H

#include <microhttpd.h>

#include "coordinator/http/body.h"
#include "coordinator/http/gate.h"

enum { RUMOR_HTTP_STATUS_LIMIT = 600 };

/* What all inquiries share. */
typedef struct {
    rumor_gate gate;
    rumor_service *service;
    rumor_clerks *clerks;
    char *openapi;
    size_t connections;
    size_t max_connections;
    size_t inquiries;
    size_t buffered_bytes;                  /* of request bodies */
    rumor_budget call_budget;               /* for requests and responses as messages */
    size_t reply_bytes;                     /* of large replies that are being sent */
    bool is_encoding;                       /* a large reply is with the clerk */
    STAILQ_HEAD(, rumor_inquiry) unencoded; /* whose large replies wait for their turn */
    size_t suspended;                       /* those in `answered` too */
    STAILQ_HEAD(, rumor_inquiry) answered;  /* suspended, and ready to go on */
    int64_t next_resume_ms;
    int64_t next_refusal_log_ms;
    uint64_t replies[RUMOR_HTTP_STATUS_LIMIT];
} rumor_site;

typedef struct rumor_inquiry {
    rumor_call call; /* first, so that the service's callback finds the rest */
    rumor_site *site;
    struct MHD_Connection *connection;
    rumor_match match;
    rumor_format format; /* of the reply, and for Connect of the request too */
    bool gzipped;
    rumor_body request;
    size_t received_bytes;
    rumor_body reply;
    size_t counted_reply_bytes; /* its part of the site's `reply_bytes` */
    int64_t patience_ms;        /* until when it stays among `unencoded` */
    unsigned http_status;       /* 0: the one that goes with call.err.code */
    enum {
        RUMOR_INQUIRY_RECEIVING,
        RUMOR_INQUIRY_WORKING,
        RUMOR_INQUIRY_SUSPENDED,
        RUMOR_INQUIRY_READY
    } phase;
    rumor_task task;
    STAILQ_ENTRY(rumor_inquiry) link;
} rumor_inquiry;

void rumor_inquiries_init(rumor_site *site);
/* Start on the next large reply if there is room. Once `closing`, none waits for room. */
void rumor_inquiries_encode(rumor_site *site, bool closing);

/* When the answered inquiries may go on, or INT64_MAX while there are none. */
int64_t rumor_inquiries_due_ms(const rumor_site *site);
/* Let them, if it is time. MHD_run must follow. */
void rumor_inquiries_resume(rumor_site *site);

/* libmicrohttpd's access handler and completion callback. `site` is a rumor_site. */
enum MHD_Result rumor_inquiry_step(void *site, struct MHD_Connection *connection, const char *path,
                                   const char *verb, const char *version, const char *upload,
                                   size_t *upload_size, void **state);
void rumor_inquiry_end(void *site, struct MHD_Connection *connection, void **state,
                       enum MHD_RequestTerminationCode reason);

#endif
