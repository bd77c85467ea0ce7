#include "worker/feed/stock.h"

#include <stdlib.h>

#include "common/macros.h"

/* A hash costs its donor the reading of a piece, and the link next to nothing. */
enum { PIECE_BYTES_A_HASH_BYTE = 64 };

typedef enum { UNKNOWN, HASH_IS_DUE, EQUAL, LACKING, PIECE_IS_DUE, COME } standing;

struct rumor_stocked {
    standing is;
    uint32_t donor; /* of what is due, or of its changes */
    uint32_t stamp;
    uint64_t ordinal; /* among the things ordered from that donor */
};

static bool is_wanted(const rumor_stock *self, size_t piece)
{
    return self->wanted >> self->pieces.list[piece].layer & 1U;
}

/* Add a piece to the counts, or with a `sign` of -1 take it out. */
static void count(rumor_stock *self, size_t piece, int sign)
{
    standing is = self->entries[piece].is;
    if (!is_wanted(self, piece) || is == EQUAL) {
        return;
    }
    int64_t bytes = sign * (int64_t)self->pieces.list[piece].bytes;
    self->missing += (size_t)(is != COME ? sign : 0);
    self->missing_bytes += (uint64_t)(is == LACKING || is == PIECE_IS_DUE ? bytes : 0);
    self->come_bytes += (uint64_t)(is == COME ? bytes : 0);
}

static void set(rumor_stock *self, size_t piece, standing is, uint32_t donor)
{
    count(self, piece, -1);
    self->entries[piece].is = is;
    self->entries[piece].donor = donor;
    count(self, piece, 1);
    if (is == UNKNOWN || is == LACKING) {
        size_t *first = is == UNKNOWN ? &self->first_unknown : &self->first_lacking;
        *first = RUMOR_MIN(*first, piece);
    }
}

rumor_status rumor_stock_open(rumor_stock *stock, rumor_pieces pieces, rumor_error *err)
{
    *stock = (rumor_stock){.pieces = pieces,
                           .entries = calloc(pieces.count + 1, sizeof *stock->entries),
                           .shared = RUMOR_LAYERS};
    if (!stock->entries) {
        return rumor_fail_memory(err, "a list of the state");
    }
    for (size_t i = 0; i < pieces.count; i++) {
        /* Only what is not trained stands a chance of being equal. */
        set(stock, i, pieces.list[i].layer <= RUMOR_LAYER_BUFFERS ? UNKNOWN : LACKING,
            RUMOR_NO_DONOR);
    }
    return RUMOR_OK;
}

void rumor_stock_close(rumor_stock *stock)
{
    rumor_pieces_free(&stock->pieces);
    free(stock->entries);
    *stock = (rumor_stock){0};
}

void rumor_stock_want(rumor_stock *stock, unsigned layers, rumor_layer shared)
{
    stock->wanted = layers;
    stock->shared = shared;
    stock->first_unknown = stock->first_lacking = 0;
    stock->missing = stock->missing_bytes = stock->come_bytes = 0;
    for (size_t i = 0; i < stock->pieces.count; i++) {
        count(stock, i, 1);
    }
}

static size_t due_bytes_of(const rumor_stock *self, size_t piece)
{
    size_t bytes = self->pieces.list[piece].bytes;
    standing is = self->entries[piece].is;
    if (is == HASH_IS_DUE) {
        return bytes / PIECE_BYTES_A_HASH_BYTE + 1;
    }
    return is == PIECE_IS_DUE ? bytes : 0;
}

void rumor_stock_take_back(rumor_stock *stock, rumor_account *account, uint64_t answered)
{
    static const standing before_order[] = {
        [HASH_IS_DUE] = UNKNOWN, [PIECE_IS_DUE] = LACKING, [COME] = COME};
    for (size_t i = 0; i < stock->pieces.count; i++) {
        const struct rumor_stocked *entry = &stock->entries[i];
        if (entry->donor == account->rank && entry->ordinal >= answered) {
            account->due_bytes -= due_bytes_of(stock, i);
            set(stock, i, before_order[entry->is], RUMOR_NO_DONOR);
        }
    }
    account->ordered = answered;
}

void rumor_stock_close_account(rumor_stock *stock, rumor_account *account)
{
    for (size_t i = 0; i < stock->pieces.count; i++) {
        struct rumor_stocked *entry = &stock->entries[i];
        if (entry->donor == account->rank && entry->ordinal < account->stamped) {
            entry->stamp = RUMOR_MAX(entry->stamp, account->stamp);
        }
    }
    rumor_stock_take_back(stock, account, 0);
    account->stamp = 0;
    account->stamped = 0;
}

void rumor_stock_note_gap(rumor_stock *stock, const rumor_account *account)
{
    for (size_t i = 0; i < stock->pieces.count; i++) {
        if (stock->entries[i].donor == account->rank && stock->entries[i].is == COME) {
            set(stock, i, LACKING, RUMOR_NO_DONOR);
        }
    }
}

static bool is_orphan(const rumor_stock *self, size_t piece)
{
    return self->pieces.list[piece].layer == self->shared && self->entries[piece].is == COME &&
           self->entries[piece].donor == RUMOR_NO_DONOR;
}

static bool can_adopt(const rumor_stock *self, size_t piece, const rumor_hello *hello)
{
    uint32_t stamp = self->entries[piece].stamp;
    return is_orphan(self, piece) && hello->oldest_stamp <= stamp && stamp <= hello->stamp;
}

size_t rumor_stock_count_orphans(const rumor_stock *stock, const rumor_hello *hello)
{
    size_t orphans = 0;
    for (size_t i = 0; i < stock->pieces.count; i++) {
        orphans += can_adopt(stock, i, hello);
    }
    return orphans;
}

/* False if the order is full. */
static bool add_to_order(rumor_stock *self, rumor_account *account, rumor_order_kind kind,
                         size_t piece, rumor_order *order)
{
    rumor_order_item *last = order->count > 0 ? &order->items[order->count - 1] : NULL;
    uint32_t stamp = kind == RUMOR_ORDER_CHANGES ? self->entries[piece].stamp : 0;
    if (last && last->kind == kind && last->stamp == stamp && last->first + last->count == piece) {
        last->count++;
    } else if (order->count < RUMOR_ORDER_ITEMS) {
        order->items[order->count++] = (rumor_order_item){kind, (uint32_t)piece, 1, stamp};
    } else {
        return false;
    }
    static const standing after_order[] = {[RUMOR_ORDER_HASHES] = HASH_IS_DUE,
                                           [RUMOR_ORDER_PIECES] = PIECE_IS_DUE,
                                           [RUMOR_ORDER_CHANGES] = COME};
    set(self, piece, after_order[kind], account->rank);
    self->entries[piece].ordinal = account->ordered++;
    account->due_bytes += due_bytes_of(self, piece);
    return true;
}

void rumor_stock_adopt(rumor_stock *stock, rumor_account *account, const rumor_hello *hello,
                       size_t *most, rumor_order *order)
{
    for (size_t i = 0; *most > 0 && i < stock->pieces.count; i++) {
        if (!can_adopt(stock, i, hello)) {
            continue;
        }
        if (!add_to_order(stock, account, RUMOR_ORDER_CHANGES, i, order)) {
            return;
        }
        --*most;
    }
    *most = 0;
}

void rumor_stock_drop_orphans(rumor_stock *stock)
{
    for (size_t i = 0; i < stock->pieces.count; i++) {
        if (is_orphan(stock, i)) {
            set(stock, i, LACKING, RUMOR_NO_DONOR);
        }
    }
}

/* Returns whether it has ordered all that stand so. */
static bool order_all(rumor_stock *self, standing is, rumor_account *account, size_t due_bytes,
                      rumor_order *order)
{
    size_t *next = is == UNKNOWN ? &self->first_unknown : &self->first_lacking;
    rumor_order_kind kind = is == UNKNOWN ? RUMOR_ORDER_HASHES : RUMOR_ORDER_PIECES;
    for (; *next < self->pieces.count; ++*next) {
        if (is_wanted(self, *next) && self->entries[*next].is == is &&
            (account->due_bytes >= due_bytes || !add_to_order(self, account, kind, *next, order))) {
            return false;
        }
    }
    return true;
}

/* Hashes come first, since only they tell how much there is to do. */
void rumor_stock_order(rumor_stock *stock, rumor_account *account, size_t due_bytes,
                       rumor_order *order)
{
    if (order_all(stock, UNKNOWN, account, due_bytes, order)) {
        (void)order_all(stock, LACKING, account, due_bytes, order);
    }
}

bool rumor_stock_has_ordered_all(const rumor_stock *stock)
{
    return RUMOR_MIN(stock->first_unknown, stock->first_lacking) == stock->pieces.count;
}

bool rumor_stock_expects(const rumor_stock *stock, const rumor_account *account,
                         const rumor_record *record)
{
    if (record->piece >= stock->pieces.count ||
        stock->entries[record->piece].donor != account->rank) {
        return false;
    }
    standing is = stock->entries[record->piece].is;
    switch (record->kind) {
    case RUMOR_RECORD_HASH:
        return is == HASH_IS_DUE && record->bytes == sizeof(rumor_piece_hash);
    case RUMOR_RECORD_PIECE:
        return is == PIECE_IS_DUE && record->bytes == stock->pieces.list[record->piece].bytes;
    default:
        return is == COME;
    }
}

void rumor_stock_note_hash(rumor_stock *stock, rumor_account *account, uint32_t piece,
                           bool is_equal)
{
    account->due_bytes -= due_bytes_of(stock, piece);
    set(stock, piece, is_equal ? EQUAL : LACKING, RUMOR_NO_DONOR);
}

void rumor_stock_note_piece(rumor_stock *stock, rumor_account *account, const rumor_record *record)
{
    bool is_shared = stock->pieces.list[record->piece].layer == stock->shared;
    account->due_bytes -= due_bytes_of(stock, record->piece);
    set(stock, record->piece, COME, is_shared ? account->rank : RUMOR_NO_DONOR);
    stock->entries[record->piece].stamp = record->stamp;
}

void rumor_stock_note_change(rumor_stock *stock, const rumor_record *record)
{
    stock->entries[record->piece].stamp = record->stamp;
}
