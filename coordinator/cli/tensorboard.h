/* Writing a job's metrics as an event file of TensorBoard's. */
#ifndef RUMOR_COORDINATOR_CLI_TENSORBOARD_H
#define RUMOR_COORDINATOR_CLI_TENSORBOARD_H

#include <rumor/v1/metrics.pb-c.h>
#include <stdio.h>

#include "common/arena.h"

/* Both return false when memory runs out; the caller checks the stream. */
bool rumor_tensorboard_begin(double time, rumor_arena *arena, FILE *out);
bool rumor_tensorboard_write(const Rumor__V1__MetricPoint *point, rumor_arena *arena, FILE *out);

#endif
