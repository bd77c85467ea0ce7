/* Noticing replicas that all train on the same data, which makes them worth no more than one. */
#include "coordinator/jobs/state.h"

enum evidence { UNKNOWN, SAME, DIFFERENT };

typedef uint64_t hash_reader(const Rumor__V1__Standing *standing);

static uint64_t batches_of(const Rumor__V1__Standing *standing)
{
    return standing->batches_hash;
}

static uint64_t gradients_of(const Rumor__V1__Standing *standing)
{
    return standing->gradients_hash;
}

static enum evidence compare_shard(const rumor_cluster *cluster, uint32_t shard, hash_reader *read)
{
    uint64_t common = 0;
    uint32_t count = 0;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        const struct member *member = member_at(cluster, replica, shard);
        if (!is_present(member) || member->record.epoch == 0) {
            continue;
        }
        uint64_t hash = read(&member->standing);
        if (hash == 0) {
            return UNKNOWN;
        }
        if (count++ > 0 && hash != common) {
            return DIFFERENT;
        }
        common = hash;
    }
    return count > 1 ? SAME : UNKNOWN;
}

/* Some shards, such as a pipeline's later stages, read no batches and give no hash. */
static bool all_are_same(const rumor_cluster *cluster, hash_reader *read)
{
    enum evidence found = UNKNOWN;
    for (uint32_t shard = 0; found != DIFFERENT && shard < cluster->shard_count; shard++) {
        enum evidence here = compare_shard(cluster, shard, read);
        found = RUMOR_MAX(found, here);
    }
    return found == SAME;
}

bool rumor_batches_differ(rumor_cluster *cluster)
{
    const char *sign = all_are_same(cluster, batches_of)     ? "read the same batches"
                       : all_are_same(cluster, gradients_of) ? "computed the same gradients"
                                                             : NULL;
    if (sign) {
        rumor_phase_set(cluster, FAILED,
                        "all replicas %s in their first steps, so together they learn no more "
                        "than one; take samples from run.indices or run.sampler, or seed the data "
                        "and any random inputs by RANK",
                        sign);
    }
    return !sign;
}
