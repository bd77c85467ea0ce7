#include "common/thread.h"

#include <signal.h>
#include <string.h>

rumor_status rumor_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, rumor_error *err)
{
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (failure) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "cannot start thread %s: %s", name,
                          strerror(failure));
    }
    pthread_setname_np(*thread, name);
    return RUMOR_OK;
}
