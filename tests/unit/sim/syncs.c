/* What the tests of changes of sync share. */
#include "tests/unit/fakes/wraps.h"
#include "tests/unit/sim/sim.h"
#include "worker/exchange/exchange.h"

WRAPS(rumor_exchange_create);

rumor_status __wrap_rumor_exchange_create(const rumor_kit *kit, rumor_buffers *buffers,
                                          uint32_t fragments, rumor_exchange **out,
                                          rumor_error *err)
{
    const sim_process *process = fake_self()->context;
    if (process->has_room_only_for_lock_step && !kit->sync->traits->lock_step) {
        *out = NULL;
        return rumor_fail_memory(err, "the boxes");
    }
    return __real_rumor_exchange_create(kit, buffers, fragments, out, err);
}

const char *const sim_syncs[] = {
    "'algorithm': 'auto'",
    "'algorithm': 'allreduce'",
    "'algorithm': 'allreduce', 'wire': 'int8'",
    "'algorithm': 'gossip'",
    "'group': {'size': 2}",
    "'every': 2, 'fragments': 2, 'outer': {'kind': 'local', 'momentum': 0.3}",
    "'group': {'size': 2}, 'outer': {'kind': 'slowmo', 'every': 3}",
    "'algorithm': 'average', 'outer': {'kind': 'nesterov', 'every': 3}",
    "'algorithm': 'stream'",
    "'algorithm': 'stream', 'every': 3, 'staleness': 1",
    "'algorithm': 'stream', 'every': 2, 'group': {'size': 2}",
};
const uint32_t sim_sync_count = RUMOR_COUNT(sim_syncs);
