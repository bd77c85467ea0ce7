/* The training thread's way to its peers: post, wait, reduce and commit, within one epoch.
 *
 * From here up, RUMOR_INTERRUPTED means that the epoch is over for this worker. Whatever was
 * committed before has been applied and nothing else has, so the state is always one that the
 * coordinator knows of. */
#ifndef RUMOR_WORKER_CHANNEL_CHANNEL_H
#define RUMOR_WORKER_CHANNEL_CHANNEL_H

#include "worker/control/control.h"

typedef struct rumor_channel rumor_channel;

/* NULL when memory runs out. `control` outlives it. */
rumor_channel *rumor_channel_create(rumor_control *control);
/* Accepts NULL. */
void rumor_channel_destroy(rumor_channel *channel);

/* Take up an epoch whose link is up. Transfers work from now on. */
rumor_status rumor_channel_enter(rumor_channel *channel, uint32_t epoch, rumor_error *err);
/* Commit that the work of entering it is done. */
rumor_status rumor_channel_open(rumor_channel *channel, const Rumor__V1__Result *result,
                                rumor_error *err);
/* Whether it was opened and is not known to be over. Only the calls below change that. */
bool rumor_channel_is_open(const rumor_channel *channel);
/* RUMOR_INTERRUPTED unless it is open, after asking the control thread. */
rumor_status rumor_channel_check(rumor_channel *channel, rumor_error *err);
/* Note that it is over, and return RUMOR_INTERRUPTED. */
rumor_status rumor_channel_interrupt(rumor_channel *channel, rumor_error *err);
/* The same, and if it never opened here, end it for the peers that wait for this worker's part. */
rumor_status rumor_channel_withdraw(rumor_channel *channel, const char *reason, rumor_error *err);

/* Of the last epoch that was entered: 0 and NULL before the first. */
uint32_t rumor_channel_epoch(const rumor_channel *channel);
const Rumor__V1__Assignment *rumor_channel_assignment(const rumor_channel *channel);
/* For another thread's transfers in the background queue. */
rumor_link *rumor_channel_link(const rumor_channel *channel);

/* See rumor_link_post_confirmed and rumor_link_post. */
rumor_status rumor_channel_post(rumor_channel *channel, const rumor_transfer *transfers,
                                size_t count, void *stream, rumor_ticket *ticket, rumor_error *err);
rumor_status rumor_channel_post_unconfirmed(rumor_channel *channel, const rumor_transfer *transfers,
                                            size_t count, void *stream, rumor_ticket *ticket,
                                            rumor_error *err);
/* See rumor_link_post_prepared and rumor_link_post_background. */
rumor_status rumor_channel_post_prepared(rumor_channel *channel, rumor_preparation preparation,
                                         const rumor_transfer *transfers, size_t count,
                                         void *stream, rumor_ticket *ticket, rumor_error *err);
rumor_status rumor_channel_post_background(rumor_channel *channel, const rumor_transfer *transfers,
                                           size_t count, rumor_ticket *ticket, rumor_error *err);
/* An all-gather of `count` elements over this worker's group. */
rumor_status rumor_channel_gather(rumor_channel *channel, void *data, size_t count,
                                  size_t element_bytes, void *stream, rumor_ticket *ticket,
                                  rumor_error *err);
bool rumor_channel_is_pending(rumor_channel *channel, rumor_ticket ticket);
/* Until the work now on `stream` is done, no wait is booked as a peer's doing. */
rumor_status rumor_channel_mark_stream(rumor_channel *channel, void *stream, rumor_error *err);
/* It ends the epoch when no byte has moved for as long as the job's timeouts allow. */
rumor_status rumor_channel_wait(rumor_channel *channel, rumor_ticket ticket, rumor_error *err);
/* Send or receive host memory of any size, in the background queue. The second waits for it. */
rumor_status rumor_channel_start_move(rumor_channel *channel, uint32_t peer, bool is_send,
                                      void *data, size_t bytes, rumor_ticket *ticket,
                                      rumor_error *err);
rumor_status rumor_channel_move(rumor_channel *channel, uint32_t peer, bool is_send, void *data,
                                size_t bytes, rumor_error *err);
/* An all-reduce. The second waits for it. */
rumor_status rumor_channel_start_reduce(rumor_channel *channel, const Rumor__V1__Team *team,
                                        const rumor_reduce_part *parts, size_t count, void *stream,
                                        rumor_ticket *ticket, rumor_error *err);
rumor_status rumor_channel_reduce(rumor_channel *channel, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_error *err);

/* What reaches each rank at a moment of its own, though ranks that need each other must act on it
 * in one step. They take the highest of each figure. */
typedef struct {
    double stops_training;
    double negated_notes_revision;
} rumor_accord;

/* What this worker has heard, and what it has last agreed on. A stop stays agreed. */
rumor_accord rumor_channel_heard(const rumor_channel *channel);
rumor_accord rumor_channel_agreed(const rumor_channel *channel);
void rumor_channel_agree(rumor_channel *channel, rumor_accord accord);
/* In a step, after those who share gradients: take it over the ranks of the replica. */
rumor_status rumor_channel_widen_accord(rumor_channel *channel, rumor_accord *accord, void *stream,
                                        rumor_error *err);
/* Whether that has shown, since the last call, that the coordinator has refused one of them. */
bool rumor_channel_take_alarm(rumor_channel *channel);

/* What was last committed. */
rumor_progress rumor_channel_progress(const rumor_channel *channel);
/* The step at which the caller says that it will finish; 0 until it does. */
void rumor_channel_expect(rumor_channel *channel, uint32_t total_steps);
uint32_t rumor_channel_expected_steps(const rumor_channel *channel);
/* The step to which a slow worker jumps when it hears of this one. After the first call, that is
 * the one before, since the others may be waiting for it at that step's end. */
void rumor_channel_stop_short_of_others(rumor_channel *channel);
uint32_t rumor_channel_jump_target(const rumor_channel *channel, uint32_t heard_step);
/* Make progress official, before applying anything that came from peers. */
rumor_status rumor_channel_commit(rumor_channel *channel, rumor_progress progress,
                                  rumor_error *err);
/* The same before loading a whole state, which this worker then holds. */
rumor_status rumor_channel_commit_state(rumor_channel *channel, rumor_progress progress,
                                        rumor_error *err);
/* A step that involved nobody else. */
void rumor_channel_commit_alone(rumor_channel *channel);

#endif
