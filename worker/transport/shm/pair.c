/* Both ends do the same three things, and tell each other over TLS how each went: open a mailbox,
 * send a region and a bell to the other's, and take what has come. No byte of a transfer is written
 * until the peer has said that it holds the region. */
#include "worker/transport/shm/pair.h"

#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "worker/transport/shm/mailbox.h"
#include "worker/transport/shm/region.h"

typedef enum { OPENED, SENT, TAKEN } stage;

typedef struct {
    uint64_t all_went_well;
    rumor_mailbox_name mailbox;
} note;

struct rumor_pair {
    rumor_poller *poller;
    rumor_pair_phase phase;
    rumor_region own, other;
    /* Each write to a bell wakes its maker's poller, so it is never read. */
    int own_bell, other_bell;
    rumor_readiness bell_is;
    rumor_duct ducts[RUMOR_QUEUES];

    /* While agreeing. */
    rumor_signal *signal;
    void *context;
    size_t slot, peers;
    uint32_t rank;
    stage stage;
    int mailbox;
    note told, heard;
    rumor_operation signals[2];
};

static void close_file(int *fd)
{
    if (*fd >= 0) {
        close(*fd);
    }
    *fd = -1;
}

static void release(rumor_pair *pair)
{
    if (pair->own_bell >= 0) {
        rumor_poller_forget(pair->poller, pair->own_bell);
    }
    close_file(&pair->own_bell);
    close_file(&pair->other_bell);
    close_file(&pair->mailbox);
    rumor_region_unmap(&pair->own);
    rumor_region_unmap(&pair->other);
}

static void tell(rumor_pair *pair, stage reached, bool went_well)
{
    pair->stage = reached;
    pair->told.all_went_well = went_well;
    for (size_t is_send = 0; is_send < 2; is_send++) {
        note *data = is_send ? &pair->told : &pair->heard;
        pair->signals[is_send] = (rumor_operation){
            .transfer = {pair->rank, is_send, true, data, sizeof *data}, .slot = pair->slot};
    }
    pair->signal(pair->context, pair->signals, 2);
}

rumor_pair *rumor_pair_create(rumor_poller *poller, const rumor_transport_epoch *epoch, size_t slot,
                              size_t peers)
{
    rumor_pair *pair = malloc(sizeof *pair);
    if (pair) {
        *pair = (rumor_pair){.poller = poller,
                             .own_bell = -1,
                             .other_bell = -1,
                             .signal = epoch->signal,
                             .context = epoch->context,
                             .slot = slot,
                             .peers = peers,
                             .rank = epoch->assignment->peers[slot]->rank};
        pair->mailbox = rumor_mailbox_open(&pair->told.mailbox);
        tell(pair, OPENED, pair->mailbox >= 0);
    }
    return pair;
}

void rumor_pair_destroy(rumor_pair *pair)
{
    if (pair) {
        release(pair);
    }
    free(pair);
}

rumor_pair_phase rumor_pair_get_phase(const rumor_pair *pair)
{
    return pair->phase;
}

static bool send_parcel(rumor_pair *pair)
{
    pair->own_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    rumor_parcel parcel = {rumor_region_make(&pair->own, pair->peers), pair->own_bell};
    bool is_sent =
        parcel.memory >= 0 && parcel.bell >= 0 &&
        rumor_poller_watch(pair->poller, parcel.bell, &pair->bell_is, NULL) == RUMOR_OK &&
        rumor_mailbox_send(pair->mailbox, &pair->heard.mailbox, parcel);
    close_file(&parcel.memory);
    return is_sent;
}

static bool take_parcel(rumor_pair *pair)
{
    rumor_parcel parcel = {-1, -1};
    bool is_taken = rumor_mailbox_take(pair->mailbox, &pair->heard.mailbox, &parcel) &&
                    rumor_region_map(&pair->other, parcel.memory);
    pair->other_bell = parcel.bell;
    close_file(&parcel.memory);
    return is_taken;
}

static void begin_sharing(rumor_pair *pair)
{
    pair->phase = RUMOR_PAIR_SHARING;
    close_file(&pair->mailbox);
    for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
        pair->ducts[queue] = (rumor_duct){.own = rumor_region_side(&pair->own, queue),
                                          .other = rumor_region_side(&pair->other, queue),
                                          .sends_when_posted = queue == RUMOR_BACKGROUND_QUEUE};
    }
}

static bool has_news(const rumor_pair *pair)
{
    return pair->phase == RUMOR_PAIR_AGREEING && pair->signals[0].done && pair->signals[1].done;
}

static void keep_agreeing(rumor_pair *pair)
{
    if (!pair->told.all_went_well || !pair->heard.all_went_well) {
        pair->phase = RUMOR_PAIR_REFUSED;
        release(pair);
    } else if (pair->stage == OPENED) {
        tell(pair, SENT, send_parcel(pair));
    } else if (pair->stage == SENT) {
        tell(pair, TAKEN, take_parcel(pair));
    } else {
        begin_sharing(pair);
    }
}

rumor_status rumor_pair_advance(rumor_pair *pair, rumor_error *err)
{
    if (has_news(pair)) {
        keep_agreeing(pair);
    }
    for (size_t queue = 0; pair->phase == RUMOR_PAIR_SHARING && queue < RUMOR_QUEUES; queue++) {
        rumor_duct *duct = &pair->ducts[queue];
        RUMOR_TRY(rumor_duct_pump(duct, err));
        if (duct->must_wake_peer) {
            duct->must_wake_peer = false;
            eventfd_write(pair->other_bell, 1);
        }
    }
    return RUMOR_OK;
}

bool rumor_pair_may_sleep(rumor_pair *pair)
{
    bool may_sleep = !has_news(pair);
    for (size_t queue = 0; pair->phase == RUMOR_PAIR_SHARING && queue < RUMOR_QUEUES; queue++) {
        may_sleep = may_sleep && rumor_duct_may_sleep(&pair->ducts[queue]);
    }
    return may_sleep;
}

void rumor_pair_start(rumor_pair *pair, rumor_operation *operation)
{
    rumor_duct_start(&pair->ducts[operation->queue], operation);
}

double rumor_pair_bytes_per_second(const rumor_pair *pair)
{
    return fmax(pair->ducts[RUMOR_STEP_QUEUE].bytes_per_second,
                pair->ducts[RUMOR_BACKGROUND_QUEUE].bytes_per_second);
}
