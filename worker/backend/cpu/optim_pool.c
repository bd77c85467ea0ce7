/* Threads that sleep until there is a pass to help with. */
#include "worker/backend/cpu/optim_pool.h"

#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/thread.h"

struct rumor_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    pthread_cond_t drained;
    void (*work)(void *context); /* NULL once it is too late to help */
    void *context;
    uint64_t serial;
    uint32_t working;
    bool stopping;
    pid_t owner;
    uint32_t helper_count;
    pthread_t helpers[];
};

static void *help(void *argument)
{
    rumor_pool *pool = argument;
    uint64_t seen = 0;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        if (!pool->work || pool->serial == seen) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        void (*work)(void *) = pool->work;
        void *context = pool->context;
        seen = pool->serial;
        pool->working++;
        pthread_mutex_unlock(&pool->lock);
        work(context);
        pthread_mutex_lock(&pool->lock);
        if (--pool->working == 0) {
            pthread_cond_signal(&pool->drained);
        }
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

rumor_pool *rumor_pool_create(uint32_t helpers)
{
    rumor_pool *pool = calloc(1, sizeof *pool + helpers * sizeof(pthread_t));
    if (!pool) {
        return NULL;
    }
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->drained, NULL);
    pool->owner = getpid();
    for (; pool->helper_count < helpers; pool->helper_count++) {
        if (rumor_thread_start(&pool->helpers[pool->helper_count], "rumor-optim", help, pool,
                               NULL) != RUMOR_OK) {
            rumor_pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void rumor_pool_destroy(rumor_pool *pool)
{
    /* A forked child has none of the threads, and its copy of the lock may be held. */
    if (pool && pool->owner == getpid()) {
        pthread_mutex_lock(&pool->lock);
        pool->stopping = true;
        pthread_cond_broadcast(&pool->posted);
        pthread_mutex_unlock(&pool->lock);
        for (uint32_t i = 0; i < pool->helper_count; i++) {
            pthread_join(pool->helpers[i], NULL);
        }
        pthread_cond_destroy(&pool->drained);
        pthread_cond_destroy(&pool->posted);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

void rumor_pool_run(rumor_pool *pool, void (*work)(void *context), void *context)
{
    if (pool->helper_count == 0 || pool->owner != getpid()) {
        work(context);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    pool->work = work;
    pool->context = context;
    pool->serial++;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->posted);

    work(context);

    pthread_mutex_lock(&pool->lock);
    pool->work = NULL;
    while (pool->working > 0) {
        pthread_cond_wait(&pool->drained, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
}
