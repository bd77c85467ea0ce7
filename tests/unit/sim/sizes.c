/* The simulated models have a few floats, so their heals are cut as finely. */
#include "worker/feed/sizes.h"
#include "tests/unit/fakes/wraps.h"
#include "tests/unit/sim/sim.h"

WRAPS(rumor_feed_get_sizes);

const rumor_feed_sizes *__wrap_rumor_feed_get_sizes(void)
{
    enum { FRAME_BYTES = 256 };
    static rumor_feed_sizes sizes;
    uint32_t frames = sim_current()->window_frames;
    sizes = (rumor_feed_sizes){.small_state_bytes = frames > 0 ? 0 : SIZE_MAX,
                               .piece_bytes = 64,
                               .frame_bytes = FRAME_BYTES,
                               .first_quota_bytes = 1,
                               .least_window_bytes = (size_t)frames * FRAME_BYTES};
    return &sizes;
}
