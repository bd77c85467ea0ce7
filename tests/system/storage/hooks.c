/* Changes the hooks that a program joins with, as $HOOKS says:
 *
 *     own           its own state is its rank, and standard error says what it is given
 *     peak          standard error gets /proc/self/status at the end
 *     loss-nan      the final loss is NaN
 *     score-fails   the `evaluate` hook fails
 *     save-fails    the `save` hook fails */
#include <math.h>
#include <rumor.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/files.h"

rumor_status __real_rumor_worker_join(rumor_worker *worker, rumor_optimizer *optimizer,
                                      const rumor_hooks *hooks, void *stream, rumor_error *err);
__typeof__(__real_rumor_worker_join) __wrap_rumor_worker_join;

static rumor_status save_own(void *context, const void **bytes, size_t *size, rumor_error *err)
{
    (void)context;
    (void)err;
    const char *rank = getenv("RUMOR_RANK");
    *bytes = rank;
    *size = rank ? strlen(rank) : 0;
    return RUMOR_OK;
}

static rumor_status restore_own(void *context, const void *bytes, size_t size, uint32_t is_own,
                                rumor_error *err)
{
    (void)context;
    (void)err;
    fprintf(stderr, "given rank %.*s's, is_own=%u\n", (int)size, (const char *)bytes, is_own);
    return RUMOR_OK;
}

static rumor_status score_nan(void *context, rumor_evaluation *out, rumor_error *err)
{
    (void)context;
    (void)err;
    out->loss = NAN;
    return RUMOR_OK;
}

static rumor_status fail_to_score(void *context, rumor_evaluation *out, rumor_error *err)
{
    (void)context;
    (void)out;
    return rumor_fail(err, RUMOR_IO, "the test set is gone");
}

static rumor_status fail_to_save(void *context, const void **bytes, size_t *size, rumor_error *err)
{
    (void)context;
    *bytes = NULL;
    *size = 0;
    return rumor_fail(err, RUMOR_INVALID, "the scheduler cannot be pickled");
}

static void print_status(void)
{
    char *text = NULL;
    size_t size = 0;
    if (rumor_file_read("/proc/self/status", SIZE_MAX, &text, &size, NULL) == RUMOR_OK) {
        fputs(text, stderr);
    }
    free(text);
}

static int is_asked(const char *change)
{
    const char *asked = getenv("HOOKS");
    return asked && strcmp(asked, change) == 0;
}

rumor_status __wrap_rumor_worker_join(rumor_worker *worker, rumor_optimizer *optimizer,
                                      const rumor_hooks *hooks, void *stream, rumor_error *err)
{
    rumor_hooks changed = *hooks;
    if (is_asked("own")) {
        changed.save_own = save_own;
        changed.restore_own = restore_own;
    } else if (is_asked("peak")) {
        atexit(print_status);
    } else if (is_asked("loss-nan")) {
        changed.evaluate = score_nan;
    } else if (is_asked("score-fails")) {
        changed.evaluate = fail_to_score;
    } else if (is_asked("save-fails")) {
        changed.save = fail_to_save;
    }
    return __real_rumor_worker_join(worker, optimizer, &changed, stream, err);
}
