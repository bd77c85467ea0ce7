/* Which workers share a GPU. All but the first on each must hide that from NCCL. */
#include "coordinator/jobs/state.h"

static uint32_t *users_of(rumor_cluster *cluster, const struct member *member)
{
    uint64_t gpu = member->record.gpu;
    return gpu ? rumor_jobs_checked(cluster, rumor_table_slot(&cluster->gpu_users, gpu)) : NULL;
}

void rumor_gpus_take(rumor_cluster *cluster, const struct member *member)
{
    uint32_t *users = users_of(cluster, member);
    if (users) {
        ++*users;
    }
}

void rumor_gpus_release(rumor_cluster *cluster, struct member *member)
{
    uint32_t *users = users_of(cluster, member);
    if (users) {
        --*users;
    }
    member->record.gpu = 0;
}

void rumor_gpus_declare(rumor_cluster *cluster, struct member *member, const char *uuid)
{
    if (member->record.gpu || !*uuid) {
        return;
    }
    member->record.gpu = rumor_table_hash(uuid);
    uint32_t *users = users_of(cluster, member);
    member->record.shares_gpu = users && ++*users > 1;
    rumor_journal_save(cluster, member);
}
