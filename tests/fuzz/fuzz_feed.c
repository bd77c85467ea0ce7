/* Whatever a peer sends, and whenever, to the recipient of a feed and to its donor.
 *
 * The input starts with a byte for the sync and the side, and one for each epoch's kind of feed.
 * Then each message is a length and so many of its bytes; the rest are zeros. A length of 0 means
 * that nothing has come yet, and END_OF_EPOCH what it says. This file stands in for the channel. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/feed/donor.h"
#include "worker/feed/recipient.h"
#include "worker/feed/sizes.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
const char *__asan_default_options(void); /* NOLINT: the sanitizer chose the name */

enum { EPOCHS = 2, PREFIX_BYTES = 1 + EPOCHS, END_OF_EPOCH = UINT8_MAX };
enum { TENSORS = 5, WIDTH = 8, PIECE_BYTES = 256, WINDOW_BYTES = 8 << 10 };
enum { DONOR, RECIPIENT, MOST_RECEIVES = 128, MOST_TURNS = 64 };

struct rumor_channel {
    const uint8_t *input, *end;
    uint32_t epoch;
    bool is_over;
    rumor_progress progress;
    Rumor__V1__Assignment assignment;
    /* A receive's ticket is its number from 1. A send is done at once, and has the ticket 0. */
    rumor_transfer receives[MOST_RECEIVES];
    rumor_ticket posted, done;
    uint64_t form; /* added to the next message, so that a hello that starts with zeros fits */
};

static void require(bool condition)
{
    if (!condition) {
        abort();
    }
}

/* An offer may announce any size. */
const char *__asan_default_options(void) /* NOLINT */
{
    return "allocator_may_return_null=1:max_allocation_size_mb=64";
}

const rumor_feed_sizes *rumor_feed_get_sizes(void)
{
    static const rumor_feed_sizes sizes = {.piece_bytes = PIECE_BYTES,
                                           .first_quota_bytes = WINDOW_BYTES,
                                           .least_window_bytes = WINDOW_BYTES};
    return &sizes;
}

uint32_t rumor_channel_epoch(const rumor_channel *channel)
{
    return channel->epoch;
}

bool rumor_channel_is_open(const rumor_channel *channel)
{
    return !channel->is_over;
}

const Rumor__V1__Assignment *rumor_channel_assignment(const rumor_channel *channel)
{
    return &channel->assignment;
}

/* Only for sleeping, which nothing here does. */
rumor_link *rumor_channel_link(const rumor_channel *channel)
{
    (void)channel;
    abort();
}

rumor_progress rumor_channel_progress(const rumor_channel *channel)
{
    return channel->progress;
}

rumor_status rumor_channel_start_move(rumor_channel *channel, uint32_t peer, bool is_send,
                                      void *data, size_t bytes, rumor_ticket *ticket,
                                      rumor_error *err)
{
    if (channel->is_over) {
        return rumor_fail(err, RUMOR_INTERRUPTED, "the epoch is over");
    }
    if (is_send) {
        /* So that the sanitizer sees it read. */
        static char wire[WINDOW_BYTES];
        memcpy(wire, data, bytes);
        *ticket = 0;
        return RUMOR_OK;
    }
    require(channel->posted - channel->done < MOST_RECEIVES);
    channel->receives[channel->posted % MOST_RECEIVES] =
        (rumor_transfer){.peer = peer, .data = data, .bytes = bytes};
    *ticket = ++channel->posted;
    return RUMOR_OK;
}

/* False if nothing has come. */
static bool deliver(rumor_channel *channel)
{
    size_t length = channel->input < channel->end ? *channel->input++ : END_OF_EPOCH;
    channel->is_over = length == END_OF_EPOCH;
    if (length == 0 || channel->is_over) {
        return false;
    }
    length = RUMOR_MIN(length, (size_t)(channel->end - channel->input));
    const rumor_transfer *receive = &channel->receives[channel->done++ % MOST_RECEIVES];
    memset(receive->data, 0, receive->bytes);
    memcpy(receive->data, channel->input, RUMOR_MIN(length, receive->bytes));
    channel->input += length;
    if (channel->form != 0) {
        ((rumor_hello *)receive->data)->form += channel->form;
        channel->form = 0;
    }
    return true;
}

bool rumor_channel_is_pending(rumor_channel *channel, rumor_ticket ticket)
{
    while (!channel->is_over && channel->done < ticket && deliver(channel)) {
    }
    return !channel->is_over && channel->done < ticket;
}

rumor_status rumor_channel_wait(rumor_channel *channel, rumor_ticket ticket, rumor_error *err)
{
    while (rumor_channel_is_pending(channel, ticket)) {
    }
    return channel->done < ticket ? rumor_fail(err, RUMOR_INTERRUPTED, "the epoch is over")
                                  : RUMOR_OK;
}

static rumor_optimizer *make_optimizer(const char *description, float *values[TENSORS])
{
    static const char *const names[TENSORS] = {"a", "b", "c", "frozen", "buffer"};
    static const uint32_t roles[TENSORS] = {RUMOR_TRAINABLE, RUMOR_TRAINABLE, RUMOR_TRAINABLE,
                                            RUMOR_FROZEN, RUMOR_BUFFER};
    static const uint64_t shape = WIDTH;
    rumor_tensor tensors[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        values[i] = calloc(WIDTH, sizeof(float));
        tensors[i] = (rumor_tensor){.size = sizeof(rumor_tensor),
                                    .name = names[i],
                                    .role = roles[i],
                                    .data = values[i],
                                    .shape = &shape,
                                    .dims = 1};
    }
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensors = tensors,
                                       .tensor_count = TENSORS,
                                       .threads = 1,
                                       .description = description};
    rumor_optimizer *optimizer = NULL;
    require(rumor_optimizer_create(&options, &optimizer, NULL) == RUMOR_OK);
    return optimizer;
}

/* As a hook that reads all that it is given. */
static rumor_status restore(void *context, const void *bytes, size_t size, rumor_error *err)
{
    (void)context;
    (void)err;
    free(memcpy(malloc(size + 1), bytes, size));
    return RUMOR_OK;
}

static rumor_status receive(const rumor_kit *kit, rumor_recipient *recipient, rumor_state *state)
{
    rumor_pieces pieces;
    require(rumor_feed_list_pieces(kit, state, &pieces, NULL) == RUMOR_OK);
    kit->channel->form = pieces.form;
    rumor_pieces_free(&pieces);
    rumor_needs needs = {RECIPIENT, (1U << RUMOR_LAYERS) - 1, .needs_extras = true};
    RUMOR_TRY(rumor_recipient_open(recipient, state, needs, NULL));
    for (size_t turn = 0; turn < MOST_TURNS; turn++) {
        rumor_ticket awaited = 0;
        RUMOR_TRY(rumor_recipient_advance(recipient, &awaited, NULL, NULL));
        rumor_delivery delivery = rumor_recipient_look(recipient);
        require(delivery.come_bytes <= delivery.bytes);
        if (delivery.offer) {
            RUMOR_TRY(rumor_offer_accept(state, delivery.offer, delivery.extras, NULL));
            rumor_recipient_drop_extras(recipient);
        }
    }
    return RUMOR_OK;
}

static rumor_status donate(const rumor_kit *kit, const rumor_state *state)
{
    RUMOR_TRY(rumor_donor_settle(kit->donor, DONOR, NULL, NULL));
    RUMOR_TRY(rumor_donor_open(kit->donor, state, DONOR, WINDOW_BYTES, NULL, NULL));
    rumor_change change = {.kind = kit->sync->shares_anchor ? RUMOR_CHANGE_OUTER_STEP
                                                            : RUMOR_CHANGE_STEP,
                           .range = rumor_engine_cut(kit->optimizer, 0, 1),
                           .wire = rumor_wires,
                           .box = kit->flat,
                           .factor = 1};
    for (size_t turn = 0; turn < MOST_TURNS; turn++) {
        bool has_work = false;
        RUMOR_TRY(rumor_donor_listen(kit->donor, &has_work, NULL));
        RUMOR_TRY(has_work ? rumor_donor_feed(kit->donor, state, NULL, NULL) : RUMOR_OK);
        kit->channel->progress.step = ++kit->channel->progress.outer_steps;
        RUMOR_TRY(rumor_donor_forward(kit->donor, &change, true, NULL, NULL));
    }
    return RUMOR_OK;
}

static void run_epochs(rumor_kit *kit, bool is_donor, const uint8_t feeds[EPOCHS])
{
    rumor_state state = {.optimizer = kit->optimizer,
                         .layout = kit->layout,
                         .device = kit->device,
                         .hooks.restore = restore};
    Rumor__V1__Copy copy = {.source = DONOR, .target = RECIPIENT};
    Rumor__V1__Copy *copies[] = {&copy};
    rumor_channel *channel = kit->channel;
    channel->assignment = (Rumor__V1__Assignment){.n_copies = 1, .copies = copies};
    rumor_recipient *recipient = rumor_recipient_create(kit);
    kit->donor = rumor_donor_create(kit);
    rumor_status status = RUMOR_OK;
    while (channel->epoch < EPOCHS && (status == RUMOR_OK || status == RUMOR_INTERRUPTED)) {
        copy.feed = RUMOR__V1__FEED__FEED_PIECES +
                    feeds[channel->epoch++] % RUMOR__V1__FEED__FEED_REMAINDER;
        channel->is_over = false;
        channel->done = channel->posted;
        status = is_donor ? donate(kit, &state) : receive(kit, recipient, &state);
    }
    rumor_recipient_destroy(recipient);
    rumor_donor_destroy(kit->donor);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < PREFIX_BYTES) {
        return 0;
    }
    /* No spool goes to the disk. */
    setenv("TMPDIR", "/dev/null", true);
    bool is_donor = data[0] & 1U;
    bool is_lock_step = data[0] & 2U;
    bool is_fused = data[0] & 4U;
    rumor_sync sync = {.traits = rumor_traits_of(is_lock_step ? "allreduce" : "gossip"),
                       .shares_anchor = !is_lock_step && data[0] & 8U};
    rumor_channel channel = {.input = data + PREFIX_BYTES, .end = data + size};
    float *values[TENSORS];
    rumor_optimizer *optimizer = make_optimizer(
        is_fused ? "{\"kind\": \"adamw\", \"lr\": 0.01}" : "{\"kind\": \"none\"}", values);
    require(!sync.shares_anchor || rumor_engine_add_outer(optimizer, NULL) == RUMOR_OK);
    const rumor_engine_layout *layout = rumor_engine_describe(optimizer);
    rumor_device device = layout->device;
    rumor_kit kit = {.sync = &sync,
                     .channel = &channel,
                     .optimizer = optimizer,
                     .layout = layout,
                     .device = &device,
                     .flat = calloc(layout->flat_count, sizeof(float))};
    run_epochs(&kit, is_donor, data + 1);
    free(kit.flat);
    rumor_optimizer_destroy(optimizer);
    for (size_t i = 0; i < TENSORS; i++) {
        free(values[i]);
    }
    return 0;
}
