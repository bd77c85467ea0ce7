/* Threads that sleep until there is a pass to help with. A forked child works without them. */
#ifndef RUMOR_WORKER_BACKEND_CPU_OPTIM_POOL_H
#define RUMOR_WORKER_BACKEND_CPU_OPTIM_POOL_H

#include <stdint.h>

typedef struct rumor_pool rumor_pool;

/* NULL when memory or threads run out. */
rumor_pool *rumor_pool_create(uint32_t helpers);
/* Accepts NULL. */
void rumor_pool_destroy(rumor_pool *pool);

/* Call `work` here and on each helper that wakes before it returns here; then wait for those. */
void rumor_pool_run(rumor_pool *pool, void (*work)(void *context), void *context);

#endif
