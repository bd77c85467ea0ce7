/* Where a lane's elements are in an array. */
#ifndef RUMOR_WORKER_OPTIM_PLACE_H
#define RUMOR_WORKER_OPTIM_PLACE_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t index;
    int count;  /* a load gives 0 for the rest of the lane, and a store leaves it out */
    bool whole; /* one vector instruction can move it */
} rumor_place;

#endif
