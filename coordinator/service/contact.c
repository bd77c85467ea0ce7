/* How other machines reach the coordinator, and the certificate by which they know it. */
#include "coordinator/service/handlers.h"

rumor_status rumor_service_keep_certificate(rumor_service *service, rumor_arena *arena,
                                            const char **pem, rumor_error *err)
{
    return rumor_store_keep_certificate(service->store, arena, pem, err);
}

rumor_status rumor_handle_get_contact(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)job;
    call->response = &service->launching.contact;
    call->done(call);
    return RUMOR_OK;
}
