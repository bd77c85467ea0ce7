/* Getting changes to the store, and holding answers back until they are there.
 *
 * When a commit fails, the jobs in it are made again from the store, as after a restart. Nothing of
 * theirs was announced, so nothing is lost, and their workers simply say it all again. */
#ifndef RUMOR_COORDINATOR_SERVICE_COMMIT_H
#define RUMOR_COORDINATOR_SERVICE_COMMIT_H

#include "coordinator/service/state.h"

typedef struct rumor_change {
    rumor_store_change stored; /* first, since the store follows its `next` */
    rumor_arena arena;         /* holds the change itself too */
    rumor_job *job;
    rumor_blueprint *blueprint; /* the one that stored.row points into */
} rumor_change;

void rumor_commits_init(rumor_commits *commits);

/* Add an empty change to the open changeset, for the caller to fill in. It takes over the arena,
 * also when it returns NULL for lack of memory. Answers about the job wait for it if it is
 * `binding`. */
rumor_change *rumor_commit_add(rumor_job *job, rumor_arena *arena, bool binding);
/* The same for the job's row, with its current spec. */
rumor_status rumor_commit_row(rumor_job *job, rumor_error *err);

/* Finish a call whose answer is set, as soon as that changeset is committed. */
void rumor_commit_answer(rumor_service *service, rumor_call *call, uint64_t changeset);

/* Hand the open changeset to the store, unless that is busy or has just failed. */
void rumor_commit_start(rumor_service *service);

#endif
