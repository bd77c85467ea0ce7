/* The fake link's queues never compete for a wire. */
#include "tests/unit/fakes/link.h"

void rumor_link_set_background_share(rumor_link *link, double bytes_for_each_step_byte)
{
    (void)link, (void)bytes_for_each_step_byte;
}
