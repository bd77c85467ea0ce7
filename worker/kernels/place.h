/* Where a lane's elements are in an array. The includer defines RUMOR_INLINE. */
#ifndef RUMOR_WORKER_KERNELS_PLACE_H
#define RUMOR_WORKER_KERNELS_PLACE_H

#include <rumor/dtype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t index;
    int count;  /* a load gives 0 for the rest of the lane, and a store leaves it out */
    bool whole; /* one vector instruction can move it */
} rumor_place;

RUMOR_INLINE size_t rumor_element_bytes(rumor_dtype type)
{
    return type == RUMOR_FP32 ? sizeof(float) : sizeof(uint16_t);
}

#endif
