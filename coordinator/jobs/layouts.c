/* The tensors and facts of each shard: the first worker declares them, and the others must agree.
 */
#include <string.h>

#include "coordinator/jobs/state.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"

static rumor_status check_own_groups(const Rumor__V1__Layout *layout, uint32_t replicas,
                                     rumor_error *err)
{
    for (size_t i = 0; i < layout->n_own_groups; i++) {
        const Rumor__V1__GroupSpec *group = layout->own_groups[i];
        uint64_t span = (uint64_t)group->size * group->stride;
        if (span == 0 || replicas % span != 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "tensors with a group of their own (size %u, stride %u) do not fit "
                              "%u replicas: size times stride must divide the replicas",
                              group->size, group->stride, replicas);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_layouts_check_replicas(const rumor_cluster *cluster, uint32_t replicas,
                                          rumor_error *err)
{
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        if (cluster->layouts[shard]) {
            RUMOR_TRY(check_own_groups(cluster->layouts[shard]->layout, replicas, err));
        }
    }
    return RUMOR_OK;
}

size_t rumor_layouts_own_groups(const rumor_cluster *cluster, uint32_t shard)
{
    return cluster->layouts[shard] ? cluster->layouts[shard]->layout->n_own_groups : 0;
}

static bool same_own_groups(const Rumor__V1__Layout *mine, const Rumor__V1__Layout *known)
{
    bool same = mine->n_own_groups == known->n_own_groups;
    for (size_t i = 0; same && i < mine->n_own_groups; i++) {
        same = mine->own_groups[i]->size == known->own_groups[i]->size &&
               mine->own_groups[i]->stride == known->own_groups[i]->stride;
    }
    return same;
}

static bool is_same_fact(const Rumor__V1__Fact *first, const Rumor__V1__Fact *second)
{
    return strcmp(first->name, second->name) == 0 && strcmp(first->value, second->value) == 0;
}

/* The first fact of `these`, from `start` on, that `those` lack or state otherwise in *other. */
static const Rumor__V1__Fact *find_unmatched(rumor_cluster *cluster, const Rumor__V1__Layout *these,
                                             const Rumor__V1__Layout *those, size_t start,
                                             const Rumor__V1__Fact **other)
{
    rumor_table places = {0};
    for (size_t i = start; i < those->n_facts; i++) {
        cluster->out_of_memory |= !rumor_table_set(&places, those->facts[i]->name, (uint32_t)i);
    }
    const Rumor__V1__Fact *unmatched = NULL;
    for (size_t i = start; !unmatched && i < these->n_facts; i++) {
        uint32_t place;
        *other =
            rumor_table_get(&places, these->facts[i]->name, &place) ? those->facts[place] : NULL;
        unmatched = *other && is_same_fact(these->facts[i], *other) ? NULL : these->facts[i];
    }
    rumor_table_free(&places);
    return unmatched;
}

static bool find_other_fact(rumor_cluster *cluster, const Rumor__V1__Layout *mine,
                            const Rumor__V1__LayoutRecord *record, char text[REASON_BYTES])
{
    const Rumor__V1__Layout *known = record->layout;
    size_t same = 0;
    while (same < RUMOR_MIN(mine->n_facts, known->n_facts) &&
           is_same_fact(mine->facts[same], known->facts[same])) {
        same++;
    }
    const Rumor__V1__Fact *there = NULL;
    const Rumor__V1__Fact *here = find_unmatched(cluster, mine, known, same, &there);
    if (!here) {
        there = find_unmatched(cluster, known, mine, same, &here);
        if (!there) {
            return false;
        }
    }
    rumor_wording_format(text, "%s is %s here, but %s on rank %u", here ? here->name : there->name,
                         here ? here->value : "not set", there ? there->value : "not set",
                         record->rank);
    return true;
}

static bool find_difference(rumor_cluster *cluster, const Rumor__V1__Layout *mine,
                            const Rumor__V1__LayoutRecord *record, char text[REASON_BYTES])
{
    const Rumor__V1__Layout *known = record->layout;
    size_t shared = RUMOR_MIN(mine->n_tensors, known->n_tensors);
    for (size_t i = 0; i < shared; i++) {
        const Rumor__V1__TensorLayout *here = mine->tensors[i];
        const Rumor__V1__TensorLayout *there = known->tensors[i];
        if (strcmp(here->name, there->name) != 0 || strcmp(here->form, there->form) != 0) {
            rumor_wording_format(text, "tensor %zu is '%s' %s here, but '%s' %s on rank %u", i,
                                 here->name, here->form, there->name, there->form, record->rank);
            return true;
        }
    }
    if (mine->n_tensors > shared) {
        rumor_wording_format(text, "it has a tensor '%s' that rank %u lacks",
                             mine->tensors[shared]->name, record->rank);
    } else if (known->n_tensors > shared) {
        rumor_wording_format(text, "it lacks the tensor '%s' of rank %u",
                             known->tensors[shared]->name, record->rank);
    } else if (strcmp(mine->optimizer, known->optimizer) != 0) {
        rumor_wording_format(text, "the optimizer is %s here, but %s on rank %u", mine->optimizer,
                             known->optimizer, record->rank);
    } else if (!same_own_groups(mine, known)) {
        rumor_wording_format(text, "its tensors' own groups are not those of rank %u",
                             record->rank);
    } else {
        return find_other_fact(cluster, mine, record, text);
    }
    return true;
}

/* Before the first epoch a layout goes with its workers, so a wrong start can be put right. */
static bool layout_binds(const rumor_cluster *cluster, uint32_t shard)
{
    bool binds = cluster->record.phase != PENDING;
    for (uint32_t replica = 0; !binds && replica < cluster->replica_count; replica++) {
        const struct member *member = member_at(cluster, replica, shard);
        binds = is_present(member) && member->record.declared;
    }
    return binds;
}

static rumor_status accept_layout(rumor_cluster *cluster, uint32_t rank, Rumor__V1__Layout *layout,
                                  rumor_error *err)
{
    if (layout->n_own_groups > 0 && !rumor_sync_is_auto(cluster->asked) &&
        !rumor_traits_of(cluster->asked->algorithm)->lock_step) {
        return rumor_fail(err, RUMOR_INVALID,
                          "tensors with a group of their own need sync.algorithm %s",
                          rumor_traits_suggest(RUMOR_ABILITY_LOCK_STEP));
    }
    RUMOR_TRY(check_own_groups(layout, cluster->replica_count, err));
    uint32_t shard = rumor_shard_of(cluster->spec->grid, rank);
    char difference[REASON_BYTES];
    /* No worker of another release gets in, so a layout of theirs binds nobody. */
    if (cluster->layouts[shard] && strcmp(cluster->layouts[shard]->release, RUMOR_VERSION) == 0) {
        if (!find_difference(cluster, layout, cluster->layouts[shard], difference)) {
            return RUMOR_OK;
        }
        if (layout_binds(cluster, shard)) {
            return rumor_fail(err, RUMOR_INVALID, "its model differs from the job's: %s",
                              difference);
        }
    }
    Rumor__V1__LayoutRecord record = RUMOR__V1__LAYOUT_RECORD__INIT;
    record.shard = shard;
    record.rank = rank;
    record.layout = layout;
    record.release = RUMOR_VERSION;
    rumor_arena arena = {0};
    Rumor__V1__LayoutRecord *kept = rumor_message_copy(&arena, &record);
    if (!kept) {
        rumor_arena_free(&arena);
        return rumor_fail_memory(err, "a layout");
    }
    rumor_arena_free(&cluster->layout_arenas[shard]);
    cluster->layout_arenas[shard] = arena;
    cluster->layouts[shard] = kept;
    rumor_rank_set_add(&cluster->journal.shards, shard);
    return RUMOR_OK;
}

rumor_status rumor_cluster_declare(rumor_cluster *cluster, const Rumor__V1__DeclareRequest *request,
                                   int64_t now_ms, rumor_error *err)
{
    if (!request->identity || !request->layout) {
        return rumor_fail(err, RUMOR_INVALID, "a declaration needs an identity and a layout");
    }
    struct member *member;
    RUMOR_TRY(rumor_roster_hear(cluster, request->identity->worker_id, now_ms, &member, err));
    if (rumor_cluster_has_ended(cluster)) {
        return RUMOR_OK;
    }
    if (!member->record.settled) {
        return rumor_fail(err, RUMOR_INVALID, "join again until the rank is settled, then declare");
    }
    uint32_t rank = member->record.rank;
    rumor_error refusal = {0};
    rumor_status status = accept_layout(cluster, rank, request->layout, &refusal);
    if (status != RUMOR_OK) {
        rumor_roster_drop(cluster, member, "refused", "%s", refusal.message);
        return rumor_fail(err, status, "rank %u was refused: %s", rank, refusal.message);
    }
    rumor_gpus_declare(cluster, member, request->gpu);
    if (!member->record.declared) {
        member->record.declared = true;
        rumor_journal_save(cluster, member);
        rumor_review_soon(cluster, "rank %u joined", rank);
    }
    return RUMOR_OK;
}

bool rumor_cluster_shares_gpu(const rumor_cluster *cluster, const char *worker_id)
{
    const struct member *member = rumor_roster_find(cluster, worker_id);
    return member && member->record.shares_gpu;
}
