/* A program's own collectives, over the job's live workers: before joining, in any step, under any
 * method, and after the job has ended. docs/reference/c-api.md says who is waited for. */
#ifndef RUMOR_WORLD_H
#define RUMOR_WORLD_H

#include <rumor/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rumor_worker;
typedef struct rumor_world rumor_world;

/* A worker has one world in its life, which may outlive it. Its options' `should_stop` and
 * `context` must stay usable until the world is closed. */
RUMOR_API rumor_status rumor_world_open(struct rumor_worker *worker, rumor_world **out,
                                        rumor_error *err);
/* No meeting waits for this worker from now on. Accepts NULL; does nothing in a forked child. */
RUMOR_API void rumor_world_close(rumor_world *world);

/* Where peers reach this worker: a name or a numeric address. The world owns the text. */
RUMOR_API const char *rumor_world_host(const rumor_world *world);
/* Equal for workers that share a kernel and a network namespace. 0 is not known, and equals none.
 */
RUMOR_API uint64_t rumor_world_machine(const rumor_world *world);
/* For a program with connections of its own: RUMOR_PRECONDITION, and why, unless the job lets them
 * leave this machine unencrypted. They use `address`, a numeric one of this machine, and may use
 * NCCL, or `interfaces` (written as NCCL_SOCKET_IFNAME is; may be NULL). */
RUMOR_API rumor_status rumor_world_check_private(const rumor_world *world, const char *address,
                                                 const char *interfaces, int uses_nccl,
                                                 rumor_error *err);

/* One collective. All but `data` and `timeout_seconds` must be the same on all who call it. */
typedef struct {
    uint32_t size;         /* sizeof(rumor_meeting) */
    uint32_t rank_count;   /* 0: all the job's ranks */
    const uint32_t *ranks; /* ascending, with this worker's among them */
    const char *name;      /* for errors, and to tell calls apart: UTF-8 of at most 160 bytes */
    const void *data;      /* host memory, also on a GPU; unused in a rank that gives nothing */
    size_t bytes;
    int32_t source; /* the one rank that gives its data; -1: all do */
    int32_t target; /* the one rank that gets data; -1: all do */
    /* With owners, `data` is as many equal slices, and each owner gets its slice only. */
    const uint32_t *owners;
    uint32_t owner_count;
    /* Nonzero: wait for every rank, also one that has yet to be replaced, wherever it is. */
    uint32_t needs_all;
    double timeout_seconds; /* 1800 */
} rumor_meeting;

/* A barrier, until more is filled in. */
RUMOR_API void rumor_meeting_init(rumor_meeting *meeting);

/* The same ranks for all who took part. */
typedef struct {
    uint32_t count;
    /* Nonzero: it went on without this process, which gets what the others got, or stays alone.
     * Before the first step, `count` is then 0 if the outcome was not kept. */
    uint32_t was_missed;
    const uint32_t *ranks; /* ascending */
    void *const *parts;    /* from each of them; NULL where there is nothing for this rank */
    /* Nonzero: the worker has not begun a step, or is in one that only warms it up. */
    uint32_t is_before_training;
    uint32_t is_warming_up;
} rumor_attendance;

/* Wait for the others and get their data. One thread at a time, while the training thread is in no
 * other call; in a hook, and after leaving the job early, the worker is alone. A failure leaves the
 * worker as it was. RUMOR_INVALID names the ranks whose calls differ, and RUMOR_TIMEOUT those that
 * did not come. The caller owns *out. */
RUMOR_API rumor_status rumor_world_meet(rumor_world *world, const rumor_meeting *meeting,
                                        rumor_attendance **out, rumor_error *err);
/* Accepts NULL. */
RUMOR_API void rumor_attendance_destroy(rumor_attendance *attendance);

/* The rank of one that this worker has met under `needs_all`, and that has been replaced or has
 * been out of the job for a lease; or -1. Thread-safe. */
RUMOR_API int rumor_world_lost_companion(rumor_world *world);

#ifdef __cplusplus
}
#endif

#endif
