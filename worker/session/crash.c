/* A program's own word on why it ends. */
#include <string.h>
#include <unistd.h>

#include "proto/tail.h"
#include "worker/control/process_id.h"
#include "worker/control/settings.h"
#include "worker/session/internal.h"

enum { TIMEOUT_MS = 3000 };

static ProtobufCBinaryData start_of(const char *text)
{
    return (ProtobufCBinaryData){strnlen(text, RUMOR_TAIL_BYTES), (uint8_t *)text};
}

static rumor_status deliver(const rumor_worker_options *options, Rumor__V1__SendLogRequest request,
                            rumor_arena *arena)
{
    rumor_settings settings = {0};
    RUMOR_TRY(rumor_settings_locate(options, arena, &settings, NULL));
    if (settings.rank >= 0) {
        request.has_rank_case = RUMOR__V1__SEND_LOG_REQUEST__HAS_RANK_RANK;
        request.rank = (uint32_t)settings.rank;
    }
    rumor_client *client = NULL;
    Rumor__V1__SendLogResponse *response = NULL;
    RUMOR_TRY(rumor_client_create(settings.coordinator, settings.token, &client, NULL));
    rumor_status status =
        rumor_tail_send(client, settings.job, NULL, request, TIMEOUT_MS, arena, &response, NULL);
    rumor_client_destroy(client);
    return status;
}

void rumor_worker_report_crash(rumor_worker *worker, const char *cause, const char *traceback)
{
    if (worker && worker->pid != getpid()) {
        return;
    }
    cause = cause && *cause ? cause : "no cause was given";
    rumor_worker_options options = {.rank = -1};
    if (worker) {
        rumor_error_set(&worker->crash, RUMOR_ABORTED, "%s", cause);
        options = rumor_control_locate(worker->control);
    }
    Rumor__V1__SendLogRequest request = RUMOR__V1__SEND_LOG_REQUEST__INIT;
    request.process_id = rumor_process_id();
    request.pid = (uint32_t)getpid();
    request.cause = start_of(cause);
    request.traceback = start_of(traceback ? traceback : "");
    rumor_arena arena = {0};
    (void)deliver(&options, request, &arena);
    rumor_arena_free(&arena);
}
