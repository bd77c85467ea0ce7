/* Forked ranks and the board on which they find each other; see cluster.h. */
#include "tests/unit/link/cluster.h"

#include <libgen.h>
#include <limits.h>
#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/transport/tcp/socket.h"

enum { MAX_EPOCHS = 16, MAX_FD = 256, POLL_US = 500 };

typedef struct {
    rumor_link_state state;
    uint64_t machine;
    atomic_bool ready;
} entry;

static struct {
    entry entries[MAX_EPOCHS][MAX_RANKS];
    atomic_uint meetings[MAX_RANKS]; /* UINT_MAX once a rank is gone */
    _Alignas(16) char shared[SHARED_BYTES];
} * board;

static const char *chosen_backend = "cpu";
static const uint8_t SECRET[] = "the secret of a test's job";

void must(const member *self, rumor_status status, const char *call)
{
    if (status != RUMOR_OK) {
        FAIL("rank %u: %s gave %s: %s", self->rank, call, rumor_status_name(status),
             self->err.message);
    }
}

void assert_mentions(const char *text, const char *part)
{
    if (!strstr(text, part)) {
        FAIL("'%s' does not mention '%s'", text, part);
    }
}

void cluster_use(const char *backend)
{
    chosen_backend = backend;
}

int cluster_run_contract(const char *given, const struct CMUnitTest *tests, size_t count)
{
    bool on_gpu = given && *given && strcmp(given, "cpu") != 0;
    const char *backends[] = {on_gpu ? given : "cpu", "shm", "standin"};
    int failures = 0;
    for (size_t i = 0; i < (on_gpu ? 1 : RUMOR_COUNT(backends)); i++) {
        print_message("On %s:\n", backends[i]);
        cluster_use(backends[i]);
        failures += _cmocka_run_group_tests(backends[i], tests, count, NULL, NULL);
    }
    return failures;
}

static bool shares_memory(void)
{
    return strcmp(chosen_backend, "shm") == 0;
}

static void open_device(member *self)
{
    bool is_standin = strcmp(chosen_backend, "standin") == 0;
    if (is_standin) {
        char program[PATH_MAX];
        char path[2 * PATH_MAX];
        assert_non_null(realpath("/proc/self/exe", program));
        snprintf(path, sizeof path, "%s/../../standin/librumor-cuda.so", dirname(program));
        setenv("RUMOR_CUDA_LIBRARY", path, 1);
    }
    const char *device = shares_memory() ? "cpu" : chosen_backend;
    MUST(rumor_device_open(is_standin ? "cuda" : device, &self->device, &self->err));
}

rumor_standin_control *standin(void)
{
    rumor_standin_control *control = (rumor_standin_control *)rumor_cuda_table("rumor_standin");
    assert_non_null(control);
    return control;
}

static void note_change(void *context)
{
    member *self = context;
    pthread_mutex_lock(&self->mutex);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
}

static void be_rank(uint32_t rank, uint32_t size, void (*body)(member *self))
{
    /* A failed assertion must end this process, not go on with the next test in it. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(3 * PATIENCE_MS / 1000);
    member self = {.rank = rank, .size = size, .mutex = PTHREAD_MUTEX_INITIALIZER};
    rumor_cond_init(&self.changed);
    self.shares_gpu = rank > 0;
    self.routes = "private";
    open_device(&self);
    self.options = (rumor_link_options){
        .device = self.device,
        .rank = rank,
        .machine = shares_memory(),
        .advertise = "127.0.0.1",
        .secret = SECRET,
        .secret_size = sizeof SECRET,
        .timeout_ms = PATIENCE_MS,
        .changed = note_change,
        .context = &self,
    };
    body(&self);
    cluster_meet(&self);
    rumor_link_destroy(self.link);
    exit(0);
}

/* Returns once every rank has ended or frozen, or one has failed. Ended ranks' pids become 0. */
static bool await_ranks(pid_t *pids, uint32_t size)
{
    for (unsigned left = (1U << size) - 1; left != 0;) {
        int status = 0;
        pid_t pid = waitpid(-1, &status, WUNTRACED);
        uint32_t rank = 0;
        while (rank < size && pids[rank] != pid) {
            rank++;
        }
        if (rank == size) {
            return false;
        }
        if (WIFSTOPPED(status) && board->meetings[rank] != UINT_MAX) {
            continue; /* another rank has paused it */
        }
        pids[rank] = WIFSTOPPED(status) ? pid : 0;
        if (status != 0 && board->meetings[rank] != UINT_MAX) {
            print_error("rank %u ended with wait status %#x\n", rank, (unsigned)status);
            return false;
        }
        left &= ~(1U << rank);
    }
    return true;
}

void cluster_run(uint32_t size, void (*body)(member *self))
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(board, MAP_FAILED);
    pid_t pids[MAX_RANKS] = {0};
    fflush(NULL);
    for (uint32_t rank = 0; rank < size; rank++) {
        pids[rank] = fork();
        assert_true(pids[rank] >= 0);
        if (pids[rank] == 0) {
            be_rank(rank, size, body);
        }
    }
    bool passed = await_ranks(pids, size);
    for (uint32_t rank = 0; rank < size; rank++) {
        if (pids[rank] > 0) {
            kill(pids[rank], SIGKILL);
            waitpid(pids[rank], NULL, 0);
        }
    }
    munmap(board, sizeof *board);
    assert_true(passed);
}

void cluster_run_case(void **state)
{
    const cluster_case *test = *state;
    cluster_run(test->size, test->body);
}

void cluster_meet(member *self)
{
    board->meetings[self->rank] = ++self->meetings;
    for (uint32_t rank = 0; rank < self->size; rank++) {
        while (board->meetings[rank] < self->meetings) {
            usleep(POLL_US);
        }
    }
}

void cluster_die(member *self)
{
    board->meetings[self->rank] = UINT_MAX;
    kill(getpid(), SIGKILL);
}

void cluster_freeze(member *self)
{
    board->meetings[self->rank] = UINT_MAX;
    kill(getpid(), SIGSTOP);
}

size_t cluster_sockets(int fds[MAX_SOCKETS])
{
    size_t count = 0;
    for (int fd = STDERR_FILENO + 1; fd < MAX_FD && count < MAX_SOCKETS; fd++) {
        int protocol = 0;
        socklen_t size = sizeof protocol;
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
            protocol == IPPROTO_TCP) {
            fds[count++] = fd;
        }
    }
    return count;
}

static void set_on_sockets(int level, int option, const void *value, socklen_t size)
{
    int fds[MAX_SOCKETS];
    for (size_t i = cluster_sockets(fds); i-- > 0;) {
        assert_int_equal(setsockopt(fds[i], level, option, value, size), 0);
    }
}

void cluster_pace(unsigned bytes_per_second)
{
    set_on_sockets(SOL_SOCKET, SO_MAX_PACING_RATE, &bytes_per_second, sizeof bytes_per_second);
}

void cluster_keep_little_unsent(void)
{
    set_on_sockets(IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){1}, sizeof(int));
}

size_t cluster_backlog(void)
{
    int fds[MAX_SOCKETS];
    size_t most = 0;
    for (size_t i = cluster_sockets(fds); i-- > 0;) {
        size_t bytes = rumor_socket_unacknowledged(fds[i]);
        most = RUMOR_MAX(most, bytes);
    }
    return most;
}

void cluster_pull_cable(void)
{
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    const struct sock_fprog program = {1, &drop};
    set_on_sockets(SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program);
}

void *cluster_shared(void)
{
    return board->shared;
}

/* The ranks of a set in order, and this one's place among them. */
static uint32_t list_ranks(const member *self, unsigned ranks, uint32_t *list, uint32_t *index)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) {
            *index = count;
        }
        if (ranks >> rank & 1U) {
            list[count++] = rank;
        }
    }
    return count;
}

rumor_link_state cluster_await(member *self, rumor_link_phase phase)
{
    rumor_link_state state;
    int64_t deadline_ms = rumor_now_ms() + 2 * (int64_t)PATIENCE_MS;
    pthread_mutex_lock(&self->mutex);
    for (rumor_link_get_state(self->link, &state); state.phase != phase;
         rumor_link_get_state(self->link, &state)) {
        if (state.phase == RUMOR_LINK_FAILED ||
            !rumor_cond_wait_until(&self->changed, &self->mutex, deadline_ms)) {
            FAIL("rank %u is in phase %d, not %d: %s", self->rank, state.phase, phase,
                 state.failure.message);
        }
    }
    pthread_mutex_unlock(&self->mutex);
    assert_int_equal(state.epoch, self->epoch);
    return state;
}

void cluster_await_loss(member *self, int32_t peer, const char *why)
{
    rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
    assert_int_equal(state.failed_peer, peer);
    assert_mentions(state.failure.message, cluster_address(self, (uint32_t)peer));
    assert_mentions(state.failure.message, why);
}

void cluster_prepare(member *self, uint32_t epoch, unsigned ranks)
{
    if (!self->link) {
        MUST(rumor_link_create(&self->options, &self->link, &self->err));
    }
    if (self->shares_gpu) {
        rumor_link_share_gpu(self->link);
    }
    uint32_t list[MAX_RANKS];
    uint32_t index = 0;
    uint32_t count = list_ranks(self, ranks, list, &index);
    self->epoch = epoch;
    rumor_link_reset(self->link, epoch);
    board->entries[epoch][self->rank].state = cluster_await(self, RUMOR_LINK_READY);
    board->entries[epoch][self->rank].machine = self->options.machine;
    board->entries[epoch][self->rank].ready = true;
    for (uint32_t i = 0; i < count; i++) {
        while (!board->entries[epoch][list[i]].ready) {
            usleep(POLL_US);
        }
    }
}

char *cluster_address(const member *self, uint32_t rank)
{
    return board->entries[self->epoch][rank].state.address;
}

static bool ends_detour(const member *self, uint32_t rank)
{
    const Rumor__V1__Detour *detour = self->detour;
    return detour && (rank == detour->ranks[0] || rank == detour->ranks[detour->n_ranks - 1]);
}

void cluster_open(member *self, unsigned ranks)
{
    uint32_t list[MAX_RANKS] = {0};
    Rumor__V1__Peer peers[MAX_RANKS];
    Rumor__V1__Peer *pointers[MAX_RANKS];
    Rumor__V1__Assignment assignment = RUMOR__V1__ASSIGNMENT__INIT;
    assignment.epoch = self->epoch;
    assignment.forces_tls = strcmp(self->routes, "tls") == 0;
    assignment.is_private = strcmp(self->routes, "private") == 0;
    assignment.members = list_ranks(self, ranks, list, &assignment.index);
    assignment.peers = pointers;
    assignment.detours = &self->detour;
    assignment.n_detours = self->detour != NULL;
    /* Backwards, since the link may not count on any order. */
    for (uint32_t i = assignment.members; i-- > 0;) {
        if (i != assignment.index) {
            rumor__v1__peer__init(&peers[i]);
            peers[i].rank = list[i];
            peers[i].index = i;
            peers[i].is_relayed = ends_detour(self, self->rank) && ends_detour(self, list[i]);
            peers[i].address = cluster_address(self, list[i]);
            peers[i].machine = board->entries[self->epoch][list[i]].machine;
            pointers[assignment.n_peers++] = &peers[i];
        }
    }
    team_storage group;
    Rumor__V1__SyncSpec sync = RUMOR__V1__SYNC_SPEC__INIT;
    if (self->group) {
        cluster_team(self, self->group, &group);
        sync.algorithm = self->is_in_lock_step ? "allreduce" : "gossip";
        assignment.sync = &sync;
        *(self->is_in_lock_step ? &assignment.replicas : &assignment.group) = &group.team;
    }
    MUST(rumor_link_open(self->link, &assignment, &self->err));
}

void cluster_enter(member *self, uint32_t epoch, unsigned ranks)
{
    cluster_prepare(self, epoch, ranks);
    cluster_open(self, ranks);
    cluster_await(self, RUMOR_LINK_UP);
}

const Rumor__V1__Team *cluster_team(const member *self, unsigned ranks, team_storage *storage)
{
    Rumor__V1__Team *team = &storage->team;
    uint32_t list[MAX_RANKS];
    uint32_t skips[RUMOR_MAX_SKIPS];
    rumor__v1__team__init(team);
    team->size = list_ranks(self, ranks, list, &team->index);
    team->n_ahead = team->n_behind = rumor_team_skips(team->size, skips);
    team->ahead = storage->ahead;
    team->behind = storage->behind;
    for (size_t k = 0; k < team->n_ahead; k++) {
        team->ahead[k] = list[(team->index + skips[k]) % team->size];
        team->behind[k] = list[(team->index + team->size - skips[k]) % team->size];
    }
    return team;
}
