/* Keeps two live jobs out of one folder.
 *
 * Locks do not cross machines on every mount, and outlive a frozen or vanished owner. So each
 * worker has an empty file under OUTPUT/.rumor, and at every *beat* replaces it by one with a new
 * name. A claim is dead when its process is seen to be gone, or has missed several beats. */
#ifndef RUMOR_WORKER_STATE_CLAIM_H
#define RUMOR_WORKER_STATE_CLAIM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

#define RUMOR_NOTES_FOLDER ".rumor"

typedef struct rumor_claim rumor_claim;

typedef enum {
    RUMOR_CLAIM_LIVE,
    RUMOR_CLAIM_ENDING, /* a rival waits for it to go */
    RUMOR_CLAIM_LEFT,   /* this worker needs it no more */
    RUMOR_CLAIM_OVER,   /* nor does any of its job */
} rumor_claim_need;

typedef struct {
    const char *output;
    const char *job;
    const char *job_id;
    uint32_t rank;
    uint32_t beat_ms;
    rumor_claim_need (*need)(void *context); /* asked at each beat, on the claim's thread */
    void *context;
} rumor_claim_options;

/* Touches no file. */
rumor_status rumor_claim_create(const rumor_claim_options *options, rumor_claim **out,
                                rumor_error *err);
/* Wait until no other job's claim is alive, and change nothing. RUMOR_EXISTS names one that is. */
rumor_status rumor_claim_await(rumor_claim *claim, atomic_uint *pulse, rumor_error *err);
/* After that, write this one and remove the dead ones. */
rumor_status rumor_claim_take(rumor_claim *claim, atomic_uint *pulse, rumor_error *err);
/* Start the thread that beats, and that takes the claim whenever it does not have it. */
rumor_status rumor_claim_keep(rumor_claim *claim, rumor_error *err);
/* RUMOR_EXISTS if another job has the folder now. From any thread. */
rumor_status rumor_claim_check(rumor_claim *claim, rumor_error *err);
/* Accepts NULL. False if its thread is stuck on the disk, and may still ask `need`. */
bool rumor_claim_destroy(rumor_claim *claim);

#endif
