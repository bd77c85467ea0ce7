/* Processes that have failed or ended, as told by themselves or by their launchers. */
#include <stdio.h>
#include <string.h>

#include "coordinator/jobs/state.h"

bool rumor_cluster_find_process(const rumor_cluster *cluster, uint64_t process_id, uint32_t *rank)
{
    for (uint32_t i = 0; i < cluster->spec->workers; i++) {
        const struct member *member = cluster->members[i];
        if (member && member->record.process_id == process_id && member->record.settled) {
            *rank = i;
            return true;
        }
    }
    return false;
}

const char *rumor_crashes_explain(const rumor_cluster *cluster)
{
    /* A job that has trained on since has got over it. */
    return cluster->record.train_epoch <= cluster->record.crash_epoch ? cluster->crash : "";
}

void rumor_cluster_note_crash(rumor_cluster *cluster, const Rumor__V1__Log *log, int64_t now_ms)
{
    cluster->now_ms = RUMOR_MAX(cluster->now_ms, now_ms);
    char who[32] = "a worker";
    if (log->has_rank_case) {
        snprintf(who, sizeof who, "rank %u", log->rank);
    }
    struct journal *journal = &cluster->journal;
    rumor_journal_event(cluster, "crashed", log->has_rank_case ? log->rank : NO_RANK, NO_RANK,
                        "%s on %s (pid %u) crashed: %s", who, log->host, log->pid, log->cause);
    if (!cluster->out_of_memory) {
        journal->events[journal->event_count - 1]->process_id = log->process_id;
    }
    uint32_t epoch = cluster->record.epoch;
    uint32_t rank = 0;
    if (cluster->record.phase == RUNNING) {
        /* One that was never seated has taken nothing from the job. */
        bool is_member = rumor_cluster_find_process(cluster, log->process_id, &rank);
        epoch = is_member ? cluster->members[rank]->record.epoch : 0;
    }
    if (epoch < cluster->record.train_epoch || rumor_cluster_has_ended(cluster)) {
        return;
    }
    rumor_wording_format(cluster->crash, "%s on %s crashed: %s", who, log->host, log->cause);
    cluster->record.crash_epoch = epoch;
    if (cluster->record.phase != RUNNING) {
        rumor_deadlines_gather(cluster->deadlines, cluster->now_ms);
    }
}

void rumor_cluster_note_exit(rumor_cluster *cluster, const Rumor__V1__Log *log, int64_t now_ms)
{
    rumor_roster_expire(cluster, now_ms);
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (is_present(member) && member->record.process_id == log->process_id &&
            !rumor_cluster_has_ended(cluster)) {
            rumor_roster_drop(cluster, member, "lost", "%s", log->cause);
        }
    }
}
