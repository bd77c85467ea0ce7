/* The donor's end of one feed: the orders that it has taken, and their answers. */
#ifndef RUMOR_WORKER_FEED_SUPPLY_H
#define RUMOR_WORKER_FEED_SUPPLY_H

#include "worker/feed/history.h"
#include "worker/feed/outflow.h"
#include "worker/state/spool.h"

/* So many orders can come during one step. */
enum { RUMOR_AWAITED_ORDERS = 32 };

typedef struct rumor_supply {
    struct rumor_supply *next; /* its owner's */
    /* Read only. */
    rumor_outflow outflow;
    bool *followed; /* for each piece, whether its changes are wanted; NULL if none ever are */
    /* Private. */
    const rumor_pieces *pieces;
    const rumor_history *history;
    Rumor__V1__Feed feed;
    uint32_t began, epoch;
    rumor_hello hello;
    rumor_order orders[RUMOR_AWAITED_ORDERS];
    rumor_ticket tickets[RUMOR_AWAITED_ORDERS];
    size_t next_order;
    rumor_order_item *items; /* that are not yet answered in full */
    size_t first_item, item_count, item_room;
    uint64_t answered;
    rumor_spool extras;
    size_t sent_extras;
    size_t change_bytes; /* since it last answered */
    bool is_busy;        /* see rumor_order */
    bool owes_gap;
    void *scratch; /* pinned */
} rumor_supply;

/* NULL when memory runs out. The first two are borrowed. */
rumor_supply *rumor_supply_create(const rumor_history *history, const rumor_pieces *pieces,
                                  uint32_t peer);
/* The link must have let go of its memory. */
void rumor_supply_destroy(rumor_supply *supply);
/* Its next hello will offer no feed to go on with. */
void rumor_supply_abandon(rumor_supply *supply);
/* The pieces that it has sent have missed a change. */
void rumor_supply_note_gap(rumor_supply *supply);

rumor_status rumor_supply_say_hello(rumor_supply *supply, Rumor__V1__Feed feed, rumor_error *err);
/* Whether it has said hello in the channel's epoch. */
bool rumor_supply_is_open(const rumor_supply *supply);
void rumor_supply_set_window(rumor_supply *supply, size_t bytes);
/* Then send again what the recipient has not applied. */
rumor_status rumor_supply_await_answer(rumor_supply *supply, void *stream, rumor_error *err);

/* The rest is as in donor.h. */
rumor_status rumor_supply_listen(rumor_supply *supply, rumor_error *err);
bool rumor_supply_has_work(const rumor_supply *supply);
rumor_status rumor_supply_answer(rumor_supply *supply, const rumor_state *state, void *stream,
                                 rumor_error *err);
rumor_status rumor_supply_forward(rumor_supply *supply, const rumor_change *change, bool is_last,
                                  void *stream, rumor_error *err);

#endif
