/* A worker's options, completed from its environment. */
#ifndef RUMOR_WORKER_CONTROL_SETTINGS_H
#define RUMOR_WORKER_CONTROL_SETTINGS_H

#include <rumor.h>
#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"
#include "worker/backend/device.h"

typedef struct {
    char *coordinator;
    char *job;
    char *token;      /* may be NULL */
    char *advertise;  /* may be NULL */
    uint64_t machine; /* as in Peer */
    char *device;     /* may be NULL */
    /* Each of these three is -1 when nothing says. */
    int64_t rank;
    int64_t local_rank;
    int64_t local_workers;
    bool rank_is_wish; /* it is a task's number, and every allocation counts from 0 */
    int gpus;
    rumor_error why_no_gpu;
    char *backends[2];
    size_t backend_count;
    char host[256];
} rumor_settings;

/* Only where the job is and which rank to ask for. It touches no device. */
rumor_status rumor_settings_locate(const rumor_worker_options *options, rumor_arena *arena,
                                   rumor_settings *settings, rumor_error *err);
rumor_status rumor_settings_read(const rumor_worker_options *options, rumor_arena *arena,
                                 rumor_settings *settings, rumor_error *err);

/* The device for the backend that the job runs on. */
rumor_status rumor_settings_pick_device(const rumor_settings *settings,
                                        const Rumor__V1__JoinResponse *joined, rumor_device *device,
                                        rumor_error *err);

#endif
