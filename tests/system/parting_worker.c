/* A worker that ends before its first step is done.
 *
 *     parting_worker fail   fails the job
 *     parting_worker hook   fails in its `update` hook
 *     parting_worker stop   says "seated", and on SIGTERM asks to stop and then joins
 *
 * Its reasons are in Latin-1, and it has no `should_stop`. It prints its last call's status. */
#include <rumor.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/error.h"

static const char REASON[] = "cannot read caf\xE9.npy";

static rumor_status update(void *context, rumor_error *err)
{
    (void)context;
    return rumor_fail(err, RUMOR_IO, "%s", REASON);
}

static rumor_status take_step(rumor_worker *worker, rumor_optimizer **optimizer)
{
    rumor_optimizer_options options = {.size = sizeof options,
                                       .description = "{\"kind\": \"none\"}"};
    rumor_hooks hooks = {.size = sizeof hooks, .update = update};
    RUMOR_TRY(rumor_optimizer_create(&options, optimizer, NULL));
    RUMOR_TRY(rumor_worker_join(worker, *optimizer, &hooks, NULL, NULL));
    return rumor_worker_step(worker, NULL, NULL);
}

static void await_sigterm(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    fprintf(stderr, "seated\n");
    int received = 0;
    sigwait(&signals, &received);
}

int main(int argc, char **argv)
{
    rumor_worker *worker = NULL;
    if (argc != 2 || rumor_worker_open(NULL, &worker, NULL) != RUMOR_OK) {
        return 1;
    }
    if (strcmp(argv[1], "fail") == 0) {
        rumor_worker_fail(worker, REASON);
    } else if (strcmp(argv[1], "stop") == 0) {
        await_sigterm();
        rumor_worker_request_stop(worker);
    }
    rumor_optimizer *optimizer = NULL;
    puts(rumor_status_name(take_step(worker, &optimizer)));
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return 0;
}
