/* The figures that heartbeats carry. Any thread may call these. */
#ifndef RUMOR_WORKER_CONTROL_METER_H
#define RUMOR_WORKER_CONTROL_METER_H

#include "common/arena.h"
#include "worker/link/link.h"

typedef struct rumor_meter rumor_meter;

/* NULL when memory runs out. */
rumor_meter *rumor_meter_create(void);
void rumor_meter_destroy(rumor_meter *meter);

rumor_status rumor_meter_begin_epoch(rumor_meter *meter, const Rumor__V1__Assignment *assignment,
                                     rumor_error *err);
void rumor_meter_expect(rumor_meter *meter, uint32_t total_steps, uint32_t batch);
void rumor_meter_add_step(rumor_meter *meter, double lr, double disagreement);
/* `peer` may be RUMOR_NO_RANK. */
void rumor_meter_add_wait(rumor_meter *meter, int32_t peer, double seconds);
double rumor_meter_wait_seconds(rumor_meter *meter);
rumor_status rumor_meter_add_value(rumor_meter *meter, const char *name, double value,
                                   rumor_error *err);

/* The totals so far and the means since the last reading. NULL when memory runs out. */
Rumor__V1__WorkerMetrics *rumor_meter_read(rumor_meter *meter, rumor_link *link,
                                           rumor_arena *arena);

#endif
