/* Grants, claims and allowances; see credit.h. */
#include "worker/transport/tcp/credit.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/transport/tcp/throttle.h"

enum { LEAST_ALLOWANCE = 4 << 10, MOST_ALLOWANCE = 1 << 20 };

struct rumor_credit {
    rumor_sender *sender;
    const rumor_receiver *receiver;
    uint64_t allowances[2]; /* by `is_send` */
    uint32_t epoch;
    uint64_t spent, claimed;
    rumor_throttle throttle;
};

rumor_credit *rumor_credit_create(rumor_sender *sender, const rumor_receiver *receiver)
{
    rumor_credit *credit = malloc(sizeof *credit);
    if (credit) {
        *credit = (rumor_credit){.sender = sender,
                                 .receiver = receiver,
                                 .allowances = {RUMOR_UNLIMITED, RUMOR_UNLIMITED}};
    }
    return credit;
}

void rumor_credit_begin_epoch(rumor_credit *credit, uint32_t epoch)
{
    credit->epoch = epoch;
    credit->spent = 0;
    credit->claimed = 0;
    rumor_throttle_restart(&credit->throttle);
}

/* The number of this epoch's latest such notice, else 0. */
static uint64_t heard(const rumor_credit *credit, rumor_frame_kind kind)
{
    rumor_frame notice = rumor_receiver_notice(credit->receiver, kind);
    return notice.epoch == credit->epoch ? notice.number : 0;
}

static void notify(rumor_credit *credit, rumor_frame_kind kind, uint64_t number)
{
    rumor_sender_notify(credit->sender, (rumor_frame){credit->epoch, 0, kind, number});
}

bool rumor_credit_has_work(const rumor_credit *credit, bool is_send)
{
    return is_send ? rumor_sender_has_uncut(credit->sender)
                   : rumor_receiver_posted(credit->receiver) >
                         rumor_throttle_granted(&credit->throttle);
}

void rumor_credit_allow(rumor_credit *credit, bool is_send, uint64_t bytes)
{
    uint64_t *allowance = &credit->allowances[is_send];
    if (bytes == RUMOR_UNLIMITED) {
        *allowance = bytes;
        return;
    }
    bytes += *allowance == RUMOR_UNLIMITED ? 0 : *allowance;
    *allowance = RUMOR_MIN(bytes, MOST_ALLOWANCE);
    /* The receiver sees only the delay that this worker's step causes, and would grant too little.
     */
    uint64_t claim = credit->spent + *allowance;
    uint64_t granted = heard(credit, RUMOR_FRAME_GRANT);
    if (is_send && claim >= RUMOR_MAX(granted, credit->claimed) + LEAST_ALLOWANCE) {
        credit->claimed = claim;
        notify(credit, RUMOR_FRAME_CLAIM, claim);
    }
}

/* One burst at a time: a notice, and the step's turn, wait for no more. */
static uint64_t cuttable_bytes(const rumor_credit *credit)
{
    uint64_t granted = heard(credit, RUMOR_FRAME_GRANT);
    if (rumor_sender_has_frames(credit->sender) || granted <= credit->spent) {
        return 0;
    }
    return RUMOR_MIN(granted - credit->spent, RUMOR_BURST_BYTES);
}

static uint64_t grantable_bytes(const rumor_credit *credit)
{
    uint64_t arrived = rumor_receiver_arrived(credit->receiver);
    uint64_t allowance = credit->allowances[false];
    uint64_t earned = allowance == RUMOR_UNLIMITED
                          ? heard(credit, RUMOR_FRAME_CLAIM)
                          : rumor_throttle_granted(&credit->throttle) + allowance;
    return rumor_throttle_room(&credit->throttle, rumor_receiver_posted(credit->receiver), arrived,
                               RUMOR_MIN(earned, arrived + MOST_ALLOWANCE));
}

static uint64_t wanted_bytes(const rumor_credit *credit, bool is_send)
{
    if (!rumor_credit_has_work(credit, is_send)) {
        return 0;
    }
    return is_send ? cuttable_bytes(credit) : grantable_bytes(credit);
}

static uint64_t allowed_bytes(const rumor_credit *credit, bool is_send)
{
    uint64_t allowance = credit->allowances[is_send];
    uint64_t wanted = allowance < LEAST_ALLOWANCE ? 0 : wanted_bytes(credit, is_send);
    return RUMOR_MIN(wanted, allowance);
}

bool rumor_credit_wants_wire(const rumor_credit *credit)
{
    return wanted_bytes(credit, true) > 0 || wanted_bytes(credit, false) > 0;
}

bool rumor_credit_can_move(const rumor_credit *credit)
{
    return allowed_bytes(credit, true) > 0 || allowed_bytes(credit, false) > 0;
}

static void use_up(uint64_t *allowance, uint64_t bytes)
{
    *allowance -= *allowance == RUMOR_UNLIMITED ? 0 : bytes;
}

void rumor_credit_move(rumor_credit *credit, double now_seconds)
{
    uint64_t cost = rumor_sender_cut(credit->sender, credit->epoch, allowed_bytes(credit, true));
    credit->spent += cost;
    use_up(&credit->allowances[true], cost);

    uint64_t more = allowed_bytes(credit, false);
    if (more > 0) {
        rumor_throttle_grant(&credit->throttle, more, rumor_receiver_arrived(credit->receiver),
                             now_seconds);
        notify(credit, RUMOR_FRAME_GRANT, rumor_throttle_granted(&credit->throttle));
        use_up(&credit->allowances[false], more);
    }
}

void rumor_credit_note_round_trip(rumor_credit *credit, double seconds)
{
    rumor_throttle_note_round_trip(&credit->throttle, seconds);
}

void rumor_credit_note_arrival(rumor_credit *credit, double now_seconds)
{
    uint64_t arrived = rumor_receiver_arrived(credit->receiver);
    rumor_throttle_note_arrival(&credit->throttle, arrived, credit->spent > arrived / 2,
                                now_seconds);
}
