/* Threads that stay out of the host program's way. */
#ifndef RUMOR_COMMON_THREAD_H
#define RUMOR_COMMON_THREAD_H

#include <pthread.h>

#include "common/error.h"

/* Start a thread with every signal blocked, so that handlers run on the program's own threads.
 * `name` has at most 15 characters. */
rumor_status rumor_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, rumor_error *err);

#endif
