/* The whole coordinator, running on threads of its own inside the calling process. */
#ifndef RUMOR_COORDINATOR_HTTP_SERVER_H
#define RUMOR_COORDINATOR_HTTP_SERVER_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

typedef struct rumor_server rumor_server;

typedef struct {
    const char *listen;      /* "HOST:PORT" or "[V6]:PORT"; port 0 takes a free one */
    const char *db_path;     /* NULL: in memory, gone at the stop */
    const char *admin_token; /* NULL: this user and root get in, which only loopback allows */
    const char *tls_cert;    /* PEM files, which are read again when renewed; both or neither */
    const char *tls_key;
    bool plain_http;                /* beyond loopback too, where it would make a certificate */
    const char *advertise;          /* its URL as other machines reach it; NULL: a guess */
    const char *kubernetes;         /* an API server's URL; NULL: it starts no pods */
    const char *kubernetes_account; /* a folder with `token`, `ca.crt` and `namespace` */
    const char *kubernetes_allow;   /* what jobs' pods may have, as in launch/kubernetes_grants.h */
    uint32_t idle_seconds;          /* 0: the default */
    uint32_t max_jobs;              /* 0: the default */
    uint32_t max_connections;       /* 0: as many as the limit on open files allows */
    uint32_t plan_mib;              /* for all specs and plans; 0: the default */
} rumor_server_options;

/* Reloads the database and is serving on return. Keeps no pointer into `options`. It raises the
 * process's limit on open files, and its threads block every signal. It logs through
 * common/log.h: events as information, and what needs an operator as warnings. */
rumor_status rumor_server_start(const rumor_server_options *options, rumor_server **out,
                                rumor_error *err);

/* Such as "http://127.0.0.1:7460", with the real port. */
const char *rumor_server_url(const rumor_server *server);

/* Of the certificate that it started with; NULL unless that is self-signed. */
const char *rumor_server_pin(const rumor_server *server);
/* The admin token. If it was given none, a random one for this process's own calls. */
const char *rumor_server_token(const rumor_server *server);

/* Commits what is pending, answers the open long polls and releases everything. Accepts NULL. */
void rumor_server_stop(rumor_server *server);

#endif
