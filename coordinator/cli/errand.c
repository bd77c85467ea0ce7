#include "coordinator/cli/errand.h"

#include <unistd.h>

#include "common/clock.h"
#include "common/thread.h"

enum { TIMEOUT_MS = 10000, PAUSE_US = 2000 };

static void *make_call(void *context)
{
    rumor_errand *errand = context;
    /* A recall that came too late for its own call interrupts the next. */
    do {
        errand->outcome.code =
            rumor_client_call(errand->client, errand->method, errand->request, TIMEOUT_MS,
                              &errand->arena, &errand->response, &errand->outcome);
    } while (errand->outcome.code == RUMOR_INTERRUPTED && !errand->is_recalled);
    errand->is_over = true;
    return NULL;
}

rumor_status rumor_errand_start(rumor_errand *errand, rumor_error *err)
{
    errand->is_over = errand->is_recalled = false;
    RUMOR_TRY(rumor_thread_start(&errand->thread, "rumor-errand", make_call, errand, err));
    errand->is_out = true;
    return RUMOR_OK;
}

bool rumor_errand_returns(rumor_errand *errand)
{
    if (!errand->is_out || !errand->is_over) {
        return false;
    }
    pthread_join(errand->thread, NULL);
    errand->is_out = false;
    return true;
}

void rumor_errand_recall(rumor_errand *errand, int64_t wait_ms)
{
    int64_t deadline_ms = rumor_now_ms() + wait_ms;
    while (errand->is_out && !rumor_errand_returns(errand)) {
        if (rumor_now_ms() >= deadline_ms && !errand->is_recalled) {
            errand->is_recalled = true;
            rumor_client_interrupt(errand->client);
        }
        usleep(PAUSE_US);
    }
}
