/* A worker's own weights, while its tensors hold a mean. They are kept in fp32, which with the
 * masters among them loses no bit. */
#include "worker/session/internal.h"

rumor_status rumor_session_set_weights_aside(rumor_worker *worker, float *room, void *stream,
                                             rumor_error *err)
{
    RUMOR_TRY(rumor_engine_export(worker->kit.optimizer, NULL, room, 1, stream, err));
    worker->averaging.aside = room;
    return RUMOR_OK;
}

rumor_status rumor_session_put_weights_back(rumor_worker *worker, void *stream, rumor_error *err)
{
    float *aside = worker->averaging.aside;
    if (!aside) {
        return RUMOR_OK;
    }
    worker->averaging.aside = NULL;
    rumor_device *device = &worker->device;
    RUMOR_TRY(rumor_engine_import(worker->kit.optimizer, NULL, aside, 1, stream, err));
    /* The next step may use `flat` on another stream. */
    return device->ops->synchronize(device, stream, err);
}
