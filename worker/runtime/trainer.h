/* A worker's life in a job with a declared model, from loading its data to the final mean. */
#ifndef RUMOR_WORKER_RUNTIME_TRAINER_H
#define RUMOR_WORKER_RUNTIME_TRAINER_H

#include <rumor.h>

typedef struct rumor_trainer rumor_trainer;

/* Fetch the rank's plan, load its data and allocate its shard. Bad data fails the whole job. */
rumor_status rumor_trainer_create(rumor_worker *worker, rumor_trainer **out, rumor_error *err);
/* After the worker has been closed. Accepts NULL. */
void rumor_trainer_destroy(rumor_trainer *trainer);

/* Join, take the job's steps and finish. */
rumor_status rumor_trainer_run(rumor_trainer *trainer, rumor_error *err);

#endif
