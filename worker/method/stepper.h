/* Takes a worker's steps by the job's method, and serves its peers once the caller has finished. */
#ifndef RUMOR_WORKER_METHOD_STEPPER_H
#define RUMOR_WORKER_METHOD_STEPPER_H

#include "worker/exchange/exchange.h"
#include "worker/exchange/gradients.h"

typedef struct rumor_stepper rumor_stepper;

/* It adds the outer state to the optimizer, if the sync has one and the optimizer none yet. */
rumor_status rumor_stepper_create(const rumor_kit *kit, rumor_buffers *buffers, void *stream,
                                  rumor_stepper **out, rumor_error *err);
/* Before the link is destroyed, and after it. Both accept NULL. */
void rumor_stepper_stop(rumor_stepper *stepper);
void rumor_stepper_destroy(rumor_stepper *stepper);
rumor_exchange *rumor_stepper_exchange(const rumor_stepper *stepper);
rumor_gradients *rumor_stepper_gradients(const rumor_stepper *stepper);

/* What outlasts a change of sync. */
typedef struct {
    double lr_scale;
    bool has_finished;
    bool never_steps_alone;
    bool listens;
} rumor_stepper_legacy;

rumor_stepper_legacy rumor_stepper_bequeath(const rumor_stepper *stepper);
void rumor_stepper_inherit(rumor_stepper *stepper, const rumor_stepper_legacy *legacy);

/* The job's lrScale, from now on. */
void rumor_stepper_scale_rate(rumor_stepper *stepper, double lr_scale);
/* In a step, the one that all who share its gradients apply. It includes what the method does to
 * an update, for a caller that updates weights itself. */
double rumor_stepper_rate_scale(const rumor_stepper *stepper);

/* When an epoch has been entered, and when it has opened for training. */
rumor_status rumor_stepper_enter(rumor_stepper *stepper, void *stream, rumor_error *err);
rumor_status rumor_stepper_begin(rumor_stepper *stepper, void *stream, rumor_error *err);

/* Between epochs, a worker that needs no peers for a step takes a few alone. */
bool rumor_stepper_may_step_alone(const rumor_stepper *stepper);
/* Not before the next epoch, or never again. */
void rumor_stepper_stop_stepping_alone(rumor_stepper *stepper, bool for_good);

/* Before the caller computes a step's gradients, so that it sees what its peers see. */
rumor_status rumor_stepper_align(rumor_stepper *stepper, void *stream, rumor_error *err);

typedef struct {
    bool is_taken;
    bool is_half_applied; /* it failed after the step was taken */
    double rate;
    double disagreement;
} rumor_step_report;

/* One attempt. RUMOR_INTERRUPTED if the step was not taken. */
rumor_status rumor_stepper_step(rumor_stepper *stepper, void *stream, rumor_step_report *report,
                                rumor_error *err);

/* The same for a substep, which the report does not count as taken. */
rumor_status rumor_stepper_substep(rumor_stepper *stepper, rumor_substep substep, void *stream,
                                   rumor_step_report *report, rumor_error *err);

/* What the caller's hooks are called for. */
typedef struct {
    uint32_t substep; /* 0 for the step itself */
    double gradient_norm;
} rumor_pending_update;

rumor_pending_update rumor_stepper_pending(const rumor_stepper *stepper);

/* The caller has taken its last step. */
void rumor_stepper_finish(rumor_stepper *stepper);

typedef enum {
    RUMOR_DUTY_FOLLOW, /* others that share its gradients may still train: take their steps */
    RUMOR_DUTY_MIX,    /* its node is idle, and others' may not be: take part in their rounds */
    RUMOR_DUTY_NONE,   /* every node is idle */
} rumor_duty;

/* What a worker that has finished owes the others in this epoch. */
rumor_duty rumor_stepper_duty(const rumor_stepper *stepper);
/* For RUMOR_DUTY_MIX: complete the round in flight, and start the next. */
rumor_status rumor_stepper_drain(rumor_stepper *stepper, void *stream, rumor_error *err);
rumor_status rumor_stepper_start_round(rumor_stepper *stepper, void *stream, rumor_error *err);

#endif
