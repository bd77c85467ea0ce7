/* What the files of this folder share. */
#ifndef RUMOR_WORKER_WORLD_INTERNAL_H
#define RUMOR_WORKER_WORLD_INTERNAL_H

#include <pthread.h>
#include <rumor/v1/meeting.pb-c.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "proto/client.h"
#include "worker/world/world.h"

#define STAGE(name) RUMOR__V1__STAGE__STAGE_##name

/* How many calls of one kind there have been at this moment of the program. */
typedef struct {
    uint64_t hash;
    uint32_t count;
} rumor_call_count;

/* Machines to which a worker has failed to connect. */
typedef struct {
    uint64_t machines[RUMOR_MOST_UNREACHED];
    size_t count;
} rumor_missed;

struct rumor_world {
    /* Fixed once it is open. */
    pid_t pid;
    uint32_t rank;
    int (*should_stop)(void *context);
    void *context;
    rumor_world_serve *serve;
    rumor_worker *worker;
    rumor_arena arena;
    rumor_contact contact;
    uint64_t caller;
    rumor_client *client;          /* the calling thread's */
    rumor_client *presence_client; /* the thread's */
    pthread_t thread;
    bool was_opened;
    bool is_open;
    atomic_int lost_companion; /* its rank, or RUMOR_NO_RANK */

    /* The calling thread's. */
    rumor_call_count *counts;
    size_t count_count;
    uint32_t last_serial;
    rumor_link *link; /* made for the first large meeting */
    char address[RUMOR_ADDRESS_BYTES];
    rumor_missed missed;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    rumor_control *control; /* NULL once the worker is closed */
    rumor_arena identity_arena;
    Rumor__V1__Identity *identity; /* the last one, from then on */
    Rumor__V1__Whereabouts at;
    bool has_left;
    double inside_since_seconds; /* 0 while the program's own code runs */
    bool told_inside;
    bool has_news;
    bool is_closing;
    uint32_t sequence;
    uint32_t serial;
    uint64_t memory;   /* the coordinator's, as last heard */
    uint64_t reminded; /* the last one that has been given the outcomes below */
    rumor_arena lasting_arena;
    Rumor__V1__Outcome **lasting;
    size_t lasting_count;
    rumor_arena last_arena;
    Rumor__V1__Outcome *last;
    Rumor__V1__Attendance **companions; /* in `lasting_arena` */
    size_t companion_count;
};

/* presence.c */

/* One request, which this completes, from either thread. `response` lives in `arena`. */
rumor_status rumor_world_ask(rumor_world *world, rumor_client *client,
                             Rumor__V1__MeetRequest *request, int64_t timeout_ms,
                             rumor_arena *arena, Rumor__V1__MeetResponse **response,
                             rumor_error *err);
/* Keep an outcome with which a new coordinator may have to be reminded. */
rumor_status rumor_world_remember(rumor_world *world, const Rumor__V1__Outcome *outcome,
                                  rumor_error *err);
/* The thread, whose argument is the world. */
void *rumor_world_keep_present(void *argument);

/* attending.c */

typedef struct {
    rumor_world *world;
    const rumor_meeting *meeting;
    rumor_arena arena;
    Rumor__V1__Occasion occasion;
    double since_seconds;
} rumor_visit;

/* Hand in a part and wait for the outcome, which lives in the visit's arena. */
rumor_status rumor_visit_attend(rumor_visit *visit, const void *part, size_t bytes,
                                Rumor__V1__Outcome **outcome, rumor_error *err);
/* Fails once the worker is to stop, or its job is over. */
rumor_status rumor_visit_may_go_on(rumor_visit *visit, rumor_error *err);
bool rumor_visit_is_in(const rumor_visit *visit, const Rumor__V1__Outcome *outcome);

/* parts.c */

/* What `giver` has for `taker`: false if nothing, else where it is in the giver's data. */
bool rumor_part_find(const rumor_meeting *meeting, uint32_t giver, uint32_t taker, size_t *offset);
size_t rumor_part_bytes(const rumor_meeting *meeting);

/* peers.c */

/* In the visit's arena. NULL when memory runs out. */
char *rumor_visit_write_note(rumor_visit *visit, char mark, const char *address);
/* Fill in the members, peers and detours from an outcome of notes. False when memory runs out. */
bool rumor_visit_list_peers(rumor_visit *visit, const Rumor__V1__Outcome *outcome,
                            Rumor__V1__Assignment *out);
/* For later notes. Whether any of them is on another machine. */
bool rumor_world_note_unreached(rumor_world *world, const Rumor__V1__Assignment *assignment,
                                const rumor_unreached *unreached);

/* direct.c */

/* A meeting whose data goes straight from worker to worker. `*parts` follows the outcome's ranks.
 * Both live in the visit's arena. */
rumor_status rumor_visit_directly(rumor_visit *visit, Rumor__V1__Outcome **outcome, void ***parts,
                                  rumor_error *err);

#endif
