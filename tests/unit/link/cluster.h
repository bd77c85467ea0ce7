/* Runs a test as several ranks, each a process of its own, and plays their coordinator. */
#ifndef RUMOR_TESTS_UNIT_LINK_CLUSTER_H
#define RUMOR_TESTS_UNIT_LINK_CLUSTER_H

#include <pthread.h>

#include "common/team.h"
#include "tests/standin/control.h"
#include "tests/unit/check.h"
#include "worker/link/link.h"

enum { MAX_RANKS = 8, PATIENCE_MS = 60000, EVERYONE = 0xFF };

typedef struct {
    uint32_t rank, size;
    rumor_device device;
    rumor_link_options options; /* may be changed until the first epoch */
    bool shares_gpu;            /* likewise; at first, all ranks but 0 are told so */
    unsigned group;             /* the ranks of its group in the next epoch, if any */
    bool is_in_lock_step;
    Rumor__V1__Detour *detour; /* one that it is on, if any */
    const char *routes;        /* as network.routes; at first "private" */
    rumor_link *link;
    uint32_t epoch;
    rumor_error err;
    uint32_t meetings;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} member;

/* A call that takes &self->err must succeed. */
#define MUST(call) must(self, (call), #call)
void must(const member *self, rumor_status status, const char *call);
void assert_mentions(const char *text, const char *part);

/* Choose what the following runs are on: "cpu", "standin", a GPU's name, or "shm" for the CPU
 * with all ranks on one machine. */
void cluster_use(const char *backend);
/* Run a group of tests on the GPU of that name, else on each of the other three. */
int cluster_run_contract(const char *given, const struct CMUnitTest *tests, size_t count);
/* In a rank that runs on the stand-in. */
rumor_standin_control *standin(void);
/* Fails unless each rank returns, or ends by cluster_die or cluster_freeze. */
void cluster_run(uint32_t size, void (*body)(member *self));

/* A cmocka test that runs `name`'s body on so many ranks. */
#define ON_RANKS(name, count)                                                                      \
    {                                                                                              \
#name " on " #count, cluster_run_case, NULL, NULL, &(cluster_case)                         \
        {                                                                                          \
            (count), (name)                                                                        \
        }                                                                                          \
    }
typedef struct {
    uint32_t size;
    void (*body)(member *self);
} cluster_case;
void cluster_run_case(void **state);

/* Wait for all ranks that are still running. */
void cluster_meet(member *self);
void cluster_die(member *self);
void cluster_freeze(member *self);
/* This process's TCP sockets, listeners included. Returns how many there are. */
enum { MAX_SOCKETS = 64 };
size_t cluster_sockets(int fds[MAX_SOCKETS]);
/* From now on each of them sends no faster than this. */
void cluster_pace(unsigned bytes_per_second);
/* From now on each of them holds at most one segment that it has not sent. */
void cluster_keep_little_unsent(void);
/* The most bytes that one of them holds, sent or not. */
size_t cluster_backlog(void);
/* From now on this process's TCP sockets drop whatever arrives, as if its cable were pulled. */
void cluster_pull_cable(void);
/* Memory that all ranks see, zeroed at the start. */
enum { SHARED_BYTES = 1 << 16 };
void *cluster_shared(void);

/* Sets of ranks are bit masks. Every rank of `ranks` is a peer of every other. */
void cluster_prepare(member *self, uint32_t epoch, unsigned ranks);
void cluster_open(member *self, unsigned ranks);
/* Both, and then wait until the link is up. */
void cluster_enter(member *self, uint32_t epoch, unsigned ranks);
/* What a rank published in this epoch. Change it between two meetings. */
char *cluster_address(const member *self, uint32_t rank);

/* Wait, by the link's own notifications, until it is in `phase`. */
rumor_link_state cluster_await(member *self, rumor_link_phase phase);
/* It fails, names the peer and its address, and mentions `why`. */
void cluster_await_loss(member *self, int32_t peer, const char *why);

typedef struct {
    Rumor__V1__Team team;
    uint32_t ahead[RUMOR_MAX_SKIPS], behind[RUMOR_MAX_SKIPS];
} team_storage;
const Rumor__V1__Team *cluster_team(const member *self, unsigned ranks, team_storage *storage);

#endif
