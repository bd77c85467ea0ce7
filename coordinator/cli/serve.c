/* `rumor serve`: the coordinator, until SIGTERM or SIGINT. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/macros.h"
#include "common/token.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/http/server.h"
#include "proto/client.h"

enum { MAX_TOKEN_BYTES = 4096 };

struct serve_request {
    rumor_server_options options;
    const char *token_file;
    bool verbose;
};

/* *token stays NULL when there is none. */
static rumor_status read_token(rumor_arena *arena, const char *file, const char **token,
                               rumor_error *err)
{
    if (file) {
        return rumor_token_read(arena, file, MAX_TOKEN_BYTES, token, err);
    }
    const char *variable = getenv("RUMOR_TOKEN");
    return variable && *variable ? rumor_token_copy(arena, "RUMOR_TOKEN", variable, token, err)
                                 : RUMOR_OK;
}

static rumor_status check_advertise(const rumor_server_options *options, rumor_error *err)
{
    const char *url = options->advertise;
    if (!url) {
        return options->kubernetes
                   ? rumor_fail(err, RUMOR_INVALID,
                                "--kubernetes needs --advertise, the URL at which pods reach "
                                "this coordinator")
                   : RUMOR_OK;
    }
    /* Whatever a worker would refuse. */
    rumor_client *client;
    rumor_status status = rumor_client_create(url, NULL, &client, err);
    if (status == RUMOR_OK && strncasecmp(url, "http:", strlen("http:")) == 0 &&
        !rumor_client_is_local(client) && !options->plain_http) {
        status = rumor_fail(err, RUMOR_INVALID,
                            "tokens would reach %s in the clear; write https://, or add "
                            "--plain-http",
                            url);
    }
    rumor_client_destroy(client);
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "--advertise");
}

static rumor_status serve(rumor_arena *arena, void *context, rumor_error *err)
{
    struct serve_request *request = context;
    rumor_server_options *options = &request->options;
    rumor_log_set_level(request->verbose ? RUMOR_LOG_DEBUG : RUMOR_LOG_INFO);
    RUMOR_TRY(read_token(arena, request->token_file, &options->admin_token, err));
    RUMOR_TRY(check_advertise(options, err));
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    sigprocmask(SIG_BLOCK, &stops, NULL);
    /* A closed log or a file size limit is then an error of one write, and not the end. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    rumor_server *server;
    RUMOR_TRY(rumor_server_start(options, &server, err));
    if (rumor_server_pin(server)) {
        fprintf(stderr, "other machines trust its certificate with RUMOR_PIN=%s\n",
                rumor_server_pin(server));
    }
    fprintf(stderr, "listening on %s\n", rumor_server_url(server));
    int received = 0;
    sigwait(&stops, &received);
    rumor_log(RUMOR_LOG_INFO, "stopping on %s; jobs go on, and resume with the next coordinator",
              received == SIGINT ? "SIGINT" : "SIGTERM");
    rumor_server_stop(server);
    return RUMOR_OK;
}

int rumor_command_serve(int argc, char **argv)
{
    struct serve_request request = {0};
    rumor_server_options *options = &request.options;
    options->listen = "127.0.0.1:7460";
    options->db_path = "rumor.db";
    options->kubernetes_account = "/var/run/secrets/kubernetes.io/serviceaccount";
    const rumor_flag flags[] = {
        {"listen", "HOST:PORT", "where to listen; port 0 takes a free one (127.0.0.1:7460)",
         .text = &options->listen},
        {"db", "FILE", "the database, made if it is not there (rumor.db)",
         .text = &options->db_path},
        {"token-file", "FILE", "holds the admin token (else $RUMOR_TOKEN)",
         .text = &request.token_file},
        {"tls-cert", "FILE", "serve HTTPS with this PEM chain, read again when renewed",
         .text = &options->tls_cert},
        {"tls-key", "FILE", "its PEM private key", .text = &options->tls_key},
        {"plain-http", NULL, "serve no HTTPS, as behind a proxy that does",
         .on = &options->plain_http},
        {"advertise", "URL", "where other machines reach it (an address that it listens on)",
         .text = &options->advertise},
        {"kubernetes", "URL", "start jobs' pods through this API server; needs --advertise",
         .text = &options->kubernetes},
        {"kubernetes-account", "DIR", "holds token, ca.crt and namespace (the pod's own account)",
         .text = &options->kubernetes_account},
        {"kubernetes-allow", "LIST",
         "what jobs may ask for, as secret=NAME,label=KEY,... (nothing)",
         .text = &options->kubernetes_allow},
        {"max-jobs", "N", "the most jobs kept, ended ones included (10000)",
         .count = &options->max_jobs},
        {"max-connections", "N", "the most open at once (as many as open files allow)",
         .count = &options->max_connections},
        {"plan-mib", "N", "memory for all jobs' specs and plans together (2048)",
         .count = &options->plan_mib},
        {"idle-seconds", "N", "close a connection that is silent this long (60)",
         .count = &options->idle_seconds},
        {"verbose", NULL, "also log every refused request", .on = &request.verbose},
    };
    const rumor_usage usage = {
        .synopsis = "[options]",
        .about =
            "Run the coordinator: the API, the dashboard and the record of jobs.\n"
            "Any address but loopback needs an admin token, and gets HTTPS: with a certificate\n"
            "of its own, unless it is given one. Without a token, only this user and root get in.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
    };
    return rumor_cli_main(&usage, argc, argv, serve, &request);
}
