/* Simulated workers for bench_coordinator.py: each is a thread with the real client and a
 * connection of its own, which joins, fetches its edges and then only sends heartbeats.
 *
 * It prints "ready" when its threads exist, starts them on SIGUSR1, prints "up SECONDS EDGES" (on
 * the monotonic clock) when all have their edges, and runs until it is killed. */
#include <rumor/v1/coordinator.pb-c.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "proto/client.h"

enum { TIMEOUT_MS = 60000, STACK_BYTES = 256 << 10 };

static struct {
    const char *url;
    char *job;
    uint32_t count;
    pthread_barrier_t start;
    atomic_uint up;
    atomic_uint edges;
} swarm;

struct worker {
    uint32_t rank;
    char id[16];
    char job_id[64];
    rumor_client *client;
    rumor_arena arena;
    Rumor__V1__Identity identity;
    Rumor__V1__Standing standing;
    uint32_t version;
    uint32_t epoch;
    /* A heartbeat is as large as a real one: it has figures for every peer. */
    rumor_arena metrics_arena;
    Rumor__V1__WorkerMetrics metrics;
};

static void check(rumor_status status, const rumor_error *err)
{
    if (status != RUMOR_OK) {
        fprintf(stderr, "failed: %s\n", err->message);
        _exit(1);
    }
}

static void *call(struct worker *worker, const char *method, const void *request)
{
    rumor_error err;
    void *response = NULL;
    rumor_arena_free(&worker->arena);
    worker->standing.sequence++;
    check(rumor_client_call(worker->client, method, request, TIMEOUT_MS, &worker->arena,
                            (void *)&response, &err),
          &err);
    return response;
}

static void join(struct worker *worker)
{
    char host[32];
    snprintf(host, sizeof host, "host-%u", worker->rank / 8);
    Rumor__V1__JoinRequest request = RUMOR__V1__JOIN_REQUEST__INIT;
    request.identity = &worker->identity;
    request.has_rank_case = RUMOR__V1__JOIN_REQUEST__HAS_RANK_RANK;
    request.rank = worker->rank;
    request.host = host;
    request.backends = (char *[]){"cpu"};
    request.n_backends = 1;
    const Rumor__V1__JoinResponse *joined = call(worker, "Join", &request);
    snprintf(worker->job_id, sizeof worker->job_id, "%s", joined->job_id);

    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    Rumor__V1__DeclareRequest declaration = RUMOR__V1__DECLARE_REQUEST__INIT;
    declaration.identity = &worker->identity;
    declaration.layout = &layout;
    call(worker, "Declare", &declaration);
    worker->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
}

static void follow(struct worker *worker, const Rumor__V1__Directive *directive)
{
    worker->version = directive->version;
    worker->epoch = directive->epoch;
    if (directive->epoch > worker->standing.seen_epoch) {
        worker->standing.seen_epoch = directive->epoch;
    }
}

static void beat(struct worker *worker)
{
    Rumor__V1__HeartbeatRequest request = RUMOR__V1__HEARTBEAT_REQUEST__INIT;
    request.identity = &worker->identity;
    request.standing = &worker->standing;
    request.known_version = worker->version;
    request.metrics = &worker->metrics;
    worker->metrics.steps += worker->standing.holding;
    worker->metrics.seconds = rumor_now_seconds();
    const Rumor__V1__DirectiveResponse *response = call(worker, "Heartbeat", &request);
    follow(worker, response->directive);
}

static void come_up(struct worker *worker, const Rumor__V1__Assignment *assignment)
{
    Rumor__V1__Standing *standing = &worker->standing;
    Rumor__V1__WorkerMetrics *metrics = &worker->metrics;
    bool is_first = !standing->holding;
    standing->holding = true;
    standing->up_epoch = standing->done_epoch = standing->mixed_epoch = assignment->epoch;
    metrics->epoch = assignment->epoch;
    metrics->edges = rumor_message_array(&worker->metrics_arena,
                                         &rumor__v1__edge_traffic__descriptor, assignment->n_peers);
    metrics->n_edges = metrics->edges ? assignment->n_peers : 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        metrics->edges[i]->peer = assignment->peers[i]->rank;
        metrics->edges[i]->sent_bytes = metrics->edges[i]->received_bytes = 1e9;
        metrics->edges[i]->wait_seconds = 1;
    }
    for (size_t i = 0; is_first && i < assignment->n_rounds; i++) {
        swarm.edges += (unsigned)assignment->rounds[i]->n_sends;
    }
    if (is_first && ++swarm.up == swarm.count) {
        printf("up %f %u\n", rumor_now_seconds(), swarm.edges);
        fflush(stdout);
    }
}

static void enter(struct worker *worker)
{
    char address[32];
    snprintf(address, sizeof address, "worker-%u:7461", worker->rank);
    Rumor__V1__EnterEpochRequest request = RUMOR__V1__ENTER_EPOCH_REQUEST__INIT;
    request.identity = &worker->identity;
    request.standing = &worker->standing;
    request.epoch = worker->epoch;
    request.address = address;
    const Rumor__V1__EnterEpochResponse *response = call(worker, "EnterEpoch", &request);
    follow(worker, response->directive);
    if (response->assignment) {
        come_up(worker, response->assignment);
    }
}

static void *simulate(void *argument)
{
    struct worker *worker = argument;
    Rumor__V1__Progress progress = RUMOR__V1__PROGRESS__INIT;
    rumor__v1__identity__init(&worker->identity);
    rumor__v1__standing__init(&worker->standing);
    rumor__v1__worker_metrics__init(&worker->metrics);
    snprintf(worker->id, sizeof worker->id, "w%u", worker->rank);
    worker->identity.job = swarm.job;
    worker->identity.job_id = worker->job_id;
    worker->identity.worker_id = worker->id;
    worker->standing.progress = &progress;
    pthread_barrier_wait(&swarm.start);
    join(worker);
    for (;;) {
        (worker->epoch > worker->standing.up_epoch ? enter : beat)(worker);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: %s URL JOB FIRST_RANK COUNT\n", argv[0]);
        return 2;
    }
    swarm.url = argv[1];
    swarm.job = argv[2];
    swarm.count = (uint32_t)strtoul(argv[4], NULL, 10);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    sigset_t go;
    sigemptyset(&go);
    sigaddset(&go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go, NULL);

    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, STACK_BYTES);
    pthread_barrier_init(&swarm.start, NULL, swarm.count + 1);
    struct worker *workers = calloc(swarm.count, sizeof *workers);
    rumor_error err = {.message = "cannot start a thread"};
    check(workers ? RUMOR_OK : RUMOR_NO_MEMORY, &err);
    for (uint32_t i = 0; i < swarm.count; i++) {
        workers[i].rank = (uint32_t)strtoul(argv[3], NULL, 10) + i;
        check(rumor_client_create(swarm.url, NULL, NULL, &workers[i].client, &err), &err);
        pthread_t thread;
        check(pthread_create(&thread, &small_stack, simulate, &workers[i]) ? RUMOR_EXHAUSTED
                                                                           : RUMOR_OK,
              &err);
    }
    puts("ready");
    fflush(stdout);
    int received;
    sigwait(&go, &received);
    pthread_barrier_wait(&swarm.start);
    for (;;) {
        pause();
    }
}
