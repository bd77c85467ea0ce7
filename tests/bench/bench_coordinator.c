/* Simulated workers for bench_coordinator.py. Each has a connection of its own, joins, fetches its
 * edges and then only sends heartbeats. With "threads", each is a thread with the real client. With
 * "sockets", one thread writes the same requests to plain sockets, since thousands of real clients
 * would take the cores that the coordinator needs.
 *
 * It prints "ready", starts on SIGUSR1, prints "up SECONDS EDGES" (on the monotonic clock) when all
 * have their edges, and runs until it is killed. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "proto/client.h"

enum { TIMEOUT_MS = 60000, STACK_BYTES = 256 << 10, LARGEST_REPLY_BYTES = 16 << 10 };

static struct {
    uint16_t port;
    char *job;
    uint32_t count;
    sigset_t go;
    pthread_barrier_t start;
    atomic_uint up;
    atomic_uint edges;
} swarm;

struct worker {
    uint32_t rank;
    char id[16];
    char job_id[64];
    Rumor__V1__Identity identity;
    Rumor__V1__Progress progress;
    Rumor__V1__Standing standing;
    uint32_t version;
    uint32_t epoch;
    /* A heartbeat is as large as a real one: it has figures for every peer. */
    rumor_arena metrics_arena;
    Rumor__V1__WorkerMetrics metrics;

    rumor_client *client; /* NULL with a plain socket */
    int fd;
    /* Of the call under way. */
    const ProtobufCMethodDescriptor *method;
    void (*take)(struct worker *worker, const void *response);
};

static void require(bool holds, const char *problem)
{
    if (!holds) {
        fprintf(stderr, "failed: %s\n", problem);
        _exit(1);
    }
}

static void write_request(const struct worker *worker, const void *request, rumor_arena *arena)
{
    size_t size;
    void *body = rumor_message_pack(arena, request, &size);
    char head[512];
    int length = snprintf(head, sizeof head,
                          "POST /rumor.v1.Coordinator/%s HTTP/1.1\r\nHost: 127.0.0.1:%u\r\n"
                          "User-Agent: rumor/" RUMOR_VERSION "\r\nAccept: */*\r\n"
                          "Content-Type: application/proto\r\nConnect-Protocol-Version: 1\r\n"
                          "Content-Length: %zu\r\n\r\n",
                          worker->method->name, swarm.port, size);
    const struct iovec parts[] = {{head, (size_t)length}, {body, size}};
    require(writev(worker->fd, parts, 2) == length + (ssize_t)size, "cannot send a request");
}

/* `take` gets the response: at once from the real client, and otherwise from read_reply. */
static void call(struct worker *worker, const char *method, const void *request,
                 void (*take)(struct worker *, const void *))
{
    rumor_arena arena = {0};
    worker->standing.sequence++;
    worker->method = protobuf_c_service_descriptor_get_method_by_name(
        &rumor__v1__coordinator__descriptor, method);
    worker->take = take;
    if (worker->client) {
        rumor_error err;
        void *response = NULL;
        require(rumor_client_call(worker->client, method, request, TIMEOUT_MS, &arena,
                                  (void *)&response, &err) == RUMOR_OK,
                err.message);
        take(worker, response);
    } else {
        write_request(worker, request, &arena);
    }
    rumor_arena_free(&arena);
}

static void take_join(struct worker *worker, const void *response)
{
    const Rumor__V1__JoinResponse *joined = response;
    snprintf(worker->job_id, sizeof worker->job_id, "%s", joined->job_id);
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
    call(worker, "Join", &request, take_join);
}

static void take_declaration(struct worker *worker, const void *response)
{
    (void)response;
    worker->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
}

static void declare(struct worker *worker)
{
    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    Rumor__V1__DeclareRequest request = RUMOR__V1__DECLARE_REQUEST__INIT;
    request.identity = &worker->identity;
    request.layout = &layout;
    call(worker, "Declare", &request, take_declaration);
}

static void follow(struct worker *worker, const Rumor__V1__Directive *directive)
{
    worker->version = directive->version;
    worker->epoch = directive->epoch;
    if (directive->epoch > worker->standing.seen_epoch) {
        worker->standing.seen_epoch = directive->epoch;
    }
}

static void take_beat(struct worker *worker, const void *response)
{
    follow(worker, ((const Rumor__V1__DirectiveResponse *)response)->directive);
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
    call(worker, "Heartbeat", &request, take_beat);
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

static void take_entry(struct worker *worker, const void *response)
{
    const Rumor__V1__EnterEpochResponse *entered = response;
    follow(worker, entered->directive);
    if (entered->assignment) {
        come_up(worker, entered->assignment);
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
    call(worker, "EnterEpoch", &request, take_entry);
}

static void call_next(struct worker *worker)
{
    if (!worker->job_id[0]) {
        join(worker);
    } else if (worker->standing.activity != RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING) {
        declare(worker);
    } else if (worker->epoch > worker->standing.up_epoch) {
        enter(worker);
    } else {
        beat(worker);
    }
}

static void wait_for_start(void)
{
    puts("ready");
    fflush(stdout);
    int received;
    sigwait(&swarm.go, &received);
}

static void *run_thread(void *worker)
{
    pthread_barrier_wait(&swarm.start);
    for (;;) {
        call_next(worker);
    }
    return NULL;
}

static void run_threads(struct worker *workers)
{
    char url[32];
    snprintf(url, sizeof url, "127.0.0.1:%u", swarm.port);
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, STACK_BYTES);
    pthread_barrier_init(&swarm.start, NULL, swarm.count + 1);
    for (struct worker *worker = workers; worker < workers + swarm.count; worker++) {
        rumor_error err;
        require(rumor_client_create(url, NULL, &worker->client, &err) == RUMOR_OK, err.message);
        pthread_t thread;
        require(pthread_create(&thread, &small_stack, run_thread, worker) == 0,
                "cannot start a thread");
    }
    wait_for_start();
    pthread_barrier_wait(&swarm.start);
    for (;;) {
        pause();
    }
}

/* A reply is small and written at once, so its start is never far ahead of its end. */
static void read_reply(struct worker *worker)
{
    static const char length_header[] = "Content-Length: ";
    static char reply[LARGEST_REPLY_BYTES + 1];
    const char *body = NULL;
    size_t size = 0;
    for (size_t received = 0; !body || reply + received < body + size;) {
        ssize_t count = read(worker->fd, reply + received, LARGEST_REPLY_BYTES - received);
        require(count > 0, "cannot read a reply");
        received += (size_t)count;
        reply[received] = '\0';
        const char *length = strstr(reply, length_header);
        const char *gap = length ? strstr(length, "\r\n\r\n") : NULL;
        if (gap) {
            body = gap + strlen("\r\n\r\n");
            size = strtoul(length + strlen(length_header), NULL, 10);
        }
    }
    require(strncmp(reply, "HTTP/1.1 200", strlen("HTTP/1.1 200")) == 0, reply);
    rumor_arena arena = {0};
    const void *response = rumor_message_unpack(&arena, worker->method->output, body, size);
    require(response != NULL, "cannot decode a reply");
    worker->take(worker, response);
    rumor_arena_free(&arena);
}

static void watch(int poller, int operation, struct worker *worker, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = worker};
    require(epoll_ctl(poller, operation, worker->fd, &event) == 0, "cannot watch a socket");
}

static void start_connecting(int poller, struct worker *worker)
{
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(swarm.port),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    worker->fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(worker->fd >= 0, "cannot make a socket");
    require(connect(worker->fd, (const struct sockaddr *)&address, sizeof address) == 0 ||
                errno == EINPROGRESS,
            "cannot connect");
    watch(poller, EPOLL_CTL_ADD, worker, EPOLLOUT);
}

static void run_sockets(struct worker *workers)
{
    int poller = epoll_create1(0);
    wait_for_start();
    for (uint32_t started = 0;;) {
        struct epoll_event events[64];
        for (size_t i = 0; i < RUMOR_COUNT(events) && started < swarm.count; i++) {
            start_connecting(poller, &workers[started++]);
        }
        int count = epoll_wait(poller, events, RUMOR_COUNT(events), started < swarm.count ? 0 : -1);
        for (int i = 0; i < count; i++) {
            struct worker *worker = events[i].data.ptr;
            if (worker->method) {
                read_reply(worker);
            } else {
                require(fcntl(worker->fd, F_SETFL, 0) == 0, "cannot make a socket blocking");
                watch(poller, EPOLL_CTL_MOD, worker, EPOLLIN);
            }
            call_next(worker);
        }
    }
}

static void init_worker(struct worker *worker, uint32_t rank)
{
    worker->rank = rank;
    snprintf(worker->id, sizeof worker->id, "w%u", rank);
    rumor__v1__identity__init(&worker->identity);
    rumor__v1__progress__init(&worker->progress);
    rumor__v1__standing__init(&worker->standing);
    rumor__v1__worker_metrics__init(&worker->metrics);
    worker->identity.job = swarm.job;
    worker->identity.job_id = worker->job_id;
    worker->identity.worker_id = worker->id;
    worker->identity.release = RUMOR_VERSION;
    worker->standing.progress = &worker->progress;
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: %s threads|sockets LOOPBACK_PORT JOB WORKERS\n", argv[0]);
        return 2;
    }
    swarm.port = (uint16_t)strtoul(argv[2], NULL, 10);
    swarm.job = argv[3];
    swarm.count = (uint32_t)strtoul(argv[4], NULL, 10);
    sigemptyset(&swarm.go);
    sigaddset(&swarm.go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &swarm.go, NULL);
    struct worker *workers = calloc(swarm.count, sizeof *workers);
    require(workers != NULL, "there is no memory for the workers");
    for (uint32_t rank = 0; rank < swarm.count; rank++) {
        init_worker(&workers[rank], rank);
    }
    (strcmp(argv[1], "threads") == 0 ? run_threads : run_sockets)(workers);
    free(workers);
    return 0;
}
