/* The simulated models have a few floats, so their heals are cut as finely, and watched more
 * closely than heartbeats allow. */
#include "tests/unit/fakes/wraps.h"
#include "tests/unit/sim/sim.h"
#include "worker/feed/sizes.h"
#include "worker/feed/stock.h"
#include "worker/recovery/conveyor.h"

WRAPS(rumor_feed_get_sizes);
WRAPS(rumor_conveyor_expect);
WRAPS(rumor_stock_note_piece);

void __wrap_rumor_stock_note_piece(rumor_stock *stock, rumor_account *account,
                                   const rumor_record *record)
{
    sim_process *process = fake_self()->context;
    process->pieces++;
    __real_rumor_stock_note_piece(stock, account, record);
}

void __wrap_rumor_conveyor_expect(rumor_conveyor *conveyor, uint64_t bytes)
{
    sim_process *process = fake_self()->context;
    process->copied_at_once += bytes;
    __real_rumor_conveyor_expect(conveyor, bytes);
}

const rumor_feed_sizes *__wrap_rumor_feed_get_sizes(void)
{
    enum { FRAME_BYTES = 448 };
    static rumor_feed_sizes sizes;
    uint32_t frames = sim_current()->window_frames;
    sizes = (rumor_feed_sizes){.small_state_bytes = frames > 0 ? sizeof(sim_lineage) : SIZE_MAX,
                               .piece_bytes = 64,

                               .first_quota_bytes = 1,
                               .least_window_bytes = (size_t)frames * FRAME_BYTES};
    return &sizes;
}
