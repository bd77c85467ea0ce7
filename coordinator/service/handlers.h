/* The handlers of the service's methods.
 *
 * Each gets a ready job, or NULL for a method that names none. One that returns RUMOR_OK has seen
 * to it that the call will be finished. One that fails has put the reason in call->err, and its
 * caller sends that. */
#ifndef RUMOR_COORDINATOR_SERVICE_HANDLERS_H
#define RUMOR_COORDINATOR_SERVICE_HANDLERS_H

#include "coordinator/service/state.h"

typedef rumor_status rumor_handler(rumor_service *service, rumor_job *job, rumor_call *call);

rumor_handler rumor_handle_create_job, rumor_handle_get_job, rumor_handle_list_jobs,
    rumor_handle_update_job, rumor_handle_cancel_job, rumor_handle_delete_job,
    rumor_handle_list_workers, rumor_handle_get_plan, rumor_handle_create_plan,
    rumor_handle_get_choices, rumor_handle_get_contact;
rumor_handler rumor_handle_list_events, rumor_handle_list_epochs, rumor_handle_get_metrics,
    rumor_handle_get_topology, rumor_handle_preview_topology, rumor_handle_get_manifest;
rumor_handler rumor_handle_join, rumor_handle_get_tasks, rumor_handle_declare,
    rumor_handle_heartbeat, rumor_handle_report, rumor_handle_enter_epoch, rumor_handle_leave;
rumor_handler rumor_handle_enlist, rumor_handle_meet;
rumor_handler rumor_handle_send_log, rumor_handle_list_logs;

/* In a text that a script may have written. */
void rumor_job_hide_secrets(const rumor_job *job, char *text);

bool rumor_rpc_only_reads(const ProtobufCMethodDescriptor *method);

/* An empty message of the method's response type; NULL with call->err set. */
void *rumor_call_new_response(rumor_call *call);

#endif
