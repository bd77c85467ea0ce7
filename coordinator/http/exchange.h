/* One request from its headers to its reply. Everything here happens on the loop. */
#ifndef RUMOR_COORDINATOR_HTTP_EXCHANGE_H
#define RUMOR_COORDINATOR_HTTP_EXCHANGE_H

#include <microhttpd.h>

#include "coordinator/http/body.h"
#include "coordinator/http/guard.h"

enum { RUMOR_HTTP_STATUS_LIMIT = 600 };

/* What all exchanges share. */
typedef struct {
    rumor_guard guard;
    rumor_service *service;
    rumor_lanes *lanes;
    char *openapi;
    size_t connections;
    size_t max_connections;
    size_t exchanges;
    size_t buffered_bytes;                   /* of request bodies */
    rumor_budget call_budget;                /* for requests and responses as messages */
    size_t reply_bytes;                      /* of large replies that are being sent */
    bool is_encoding;                        /* a large reply is on the lane */
    STAILQ_HEAD(, rumor_exchange) unencoded; /* whose large replies wait for their turn */
    size_t suspended;                        /* those in `answered` too */
    STAILQ_HEAD(, rumor_exchange) answered;  /* suspended, and ready to go on */
    int64_t next_resume_ms;
    int64_t next_refusal_log_ms;
    uint64_t replies[RUMOR_HTTP_STATUS_LIMIT];
} rumor_site;

typedef struct rumor_exchange {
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
    enum { RUMOR_RECEIVING, RUMOR_WORKING, RUMOR_SUSPENDED, RUMOR_READY } phase;
    rumor_task task;
    STAILQ_ENTRY(rumor_exchange) link;
} rumor_exchange;

void rumor_exchanges_init(rumor_site *site);
/* Start on the next large reply if there is room. Once `closing`, none waits for room. */
void rumor_exchanges_encode(rumor_site *site, bool closing);

/* When the answered exchanges may go on, or INT64_MAX while there are none. */
int64_t rumor_exchanges_due_ms(const rumor_site *site);
/* Let them, if it is time. MHD_run must follow. */
void rumor_exchanges_resume(rumor_site *site);

/* libmicrohttpd's access handler and completion callback. `site` is a rumor_site. */
enum MHD_Result rumor_exchange_step(void *site, struct MHD_Connection *connection, const char *path,
                                    const char *verb, const char *version, const char *upload,
                                    size_t *upload_size, void **state);
void rumor_exchange_end(void *site, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode reason);

#endif
