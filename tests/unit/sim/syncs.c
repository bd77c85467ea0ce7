#include "tests/unit/sim/sim.h"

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
