/* The job's own state, from pending to one of its three ends. */
#include <string.h>

#include "coordinator/jobs/state.h"

bool rumor_cluster_has_ended(const rumor_cluster *cluster)
{
    return cluster->record.phase >= SUCCEEDED;
}

const char *rumor_cluster_state(const rumor_cluster *cluster)
{
    static const char *const names[] = {
        [PENDING] = "pending",     [RUNNING] = "running", [PAUSED] = "paused",
        [SUCCEEDED] = "succeeded", [FAILED] = "failed",   [CANCELLED] = "cancelled",
    };
    return names[cluster->record.phase];
}

rumor_cluster_ending rumor_cluster_ending_of(const rumor_cluster *cluster)
{
    const char *state =
        rumor_cluster_has_ended(cluster) ? rumor_cluster_state(cluster) : "cancelled";
    return (rumor_cluster_ending){state, cluster->record.mean_epoch};
}

bool rumor_cluster_has_had_workers(const rumor_cluster *cluster)
{
    return cluster->backend[0] != '\0';
}

static void end_job(rumor_cluster *cluster)
{
    rumor_epoch_close(cluster, "the job ended");
    struct member *member;
    TAILQ_FOREACH(member, &cluster->leases, by_lease)
    {
        rumor_journal_save(cluster, member);
    }
}

void rumor_phase_set(rumor_cluster *cluster, Rumor__V1__JobPhase phase, const char *format, ...)
{
    if (rumor_cluster_has_ended(cluster)) {
        return;
    }
    char given[REASON_BYTES];
    FORMAT_ARGUMENTS(given);
    const char *crash = *given ? rumor_crashes_explain(cluster) : "";
    char reason[REASON_BYTES];
    rumor_wording_format(reason, "%s%s%s", given, *crash ? "; " : "", crash);
    if (strcmp(reason, cluster->reason) != 0) {
        memcpy(cluster->reason, reason, sizeof reason);
        cluster->journal.cluster = true;
    }
    if (phase == cluster->record.phase) {
        return;
    }
    cluster->record.phase = phase;
    rumor_deadlines_set_patience(
        cluster->deadlines, phase == PAUSED ? cluster->now_ms + cluster->join_ms : RUMOR_NEVER);
    const char *name = rumor_cluster_state(cluster);
    const char *verb = phase == RUNNING || phase == PAUSED ? "is "
                       : phase == CANCELLED                ? "was "
                                                           : "";
    rumor_journal_event(cluster, name, NO_RANK, NO_RANK, "the job %s%s%s%s", verb, name,
                        reason[0] ? ": " : "", reason);
    rumor_journal_wake_all(cluster);
    if (rumor_cluster_has_ended(cluster)) {
        end_job(cluster);
    }
}

rumor_status rumor_cluster_cancel(rumor_cluster *cluster, rumor_error *err)
{
    rumor_phase_set(cluster, CANCELLED, "%s", "");
    if (cluster->record.phase != CANCELLED) {
        return rumor_fail(err, RUMOR_PRECONDITION, "job %s has already %s", cluster->spec->name,
                          rumor_cluster_state(cluster));
    }
    return RUMOR_OK;
}

void rumor_cluster_fail(rumor_cluster *cluster, const char *reason)
{
    rumor_phase_set(cluster, FAILED, "%s", reason);
}
