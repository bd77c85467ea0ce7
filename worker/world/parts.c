/* Which bytes of a meeting go from whom to whom. */
#include "worker/world/internal.h"

size_t rumor_part_bytes(const rumor_meeting *meeting)
{
    return meeting->owner_count ? meeting->bytes / meeting->owner_count : meeting->bytes;
}

bool rumor_part_find(const rumor_meeting *meeting, uint32_t giver, uint32_t taker, size_t *offset)
{
    *offset = 0;
    if ((meeting->source >= 0 && giver != (uint32_t)meeting->source) ||
        (meeting->target >= 0 && taker != (uint32_t)meeting->target)) {
        return false;
    }
    for (uint32_t i = 0; i < meeting->owner_count; i++) {
        if (meeting->owners[i] == taker) {
            *offset = i * rumor_part_bytes(meeting);
            return true;
        }
    }
    return meeting->owner_count == 0;
}
