/* Which pieces a recipient has, lacks and has ordered, and from whom. No I/O. */
#ifndef RUMOR_WORKER_FEED_STOCK_H
#define RUMOR_WORKER_FEED_STOCK_H

#include "worker/feed/records.h"
#include "worker/state/pieces.h"

#define RUMOR_NO_DONOR UINT32_MAX

/* What a recipient and one donor have agreed on since their feed began. */
typedef struct {
    uint32_t rank;
    uint32_t stamp;   /* of the last RUMOR_RECORD_STAMP */
    uint64_t stamped; /* how many things the donor had answered by then */
    uint64_t ordered; /* things, as the donor counts its answers */
    size_t due_bytes; /* of those that have not come */
} rumor_account;

/* Only stock.c writes it. */
typedef struct {
    rumor_pieces pieces;
    struct rumor_stocked *entries;
    unsigned wanted;                     /* a bit for each layer */
    rumor_layer shared;                  /* whose pieces must be kept current, or RUMOR_LAYERS */
    size_t first_unknown, first_lacking; /* none before these is still to be ordered */
    /* Of the wanted pieces. */
    size_t missing;
    uint64_t missing_bytes; /* of those that are known to differ */
    uint64_t come_bytes;
} rumor_stock;

/* It takes over `pieces`, and has none of them yet. Close it even after a failure. */
rumor_status rumor_stock_open(rumor_stock *stock, rumor_pieces pieces, rumor_error *err);
void rumor_stock_close(rumor_stock *stock);
void rumor_stock_want(rumor_stock *stock, unsigned layers, rumor_layer shared);

/* The donor has forgotten all but its first `answered` orders. */
void rumor_stock_take_back(rumor_stock *stock, rumor_account *account, uint64_t answered);
/* The feed has ended. Its shared pieces are *orphans*: nobody sends their changes. */
void rumor_stock_close_account(rumor_stock *stock, rumor_account *account);
/* The donor has stopped sending changes, so those pieces will be ordered again. */
void rumor_stock_note_gap(rumor_stock *stock, const rumor_account *account);
/* The orphans that a donor could make current. */
size_t rumor_stock_count_orphans(const rumor_stock *stock, const rumor_hello *hello);
/* Order the changes of up to *most of them, and lower that by how many. */
void rumor_stock_adopt(rumor_stock *stock, rumor_account *account, const rumor_hello *hello,
                       size_t *most, rumor_order *order);
/* Those that are left will be ordered again. */
void rumor_stock_drop_orphans(rumor_stock *stock);

/* Add missing pieces to an order, until `due_bytes` are due from that donor. */
void rumor_stock_order(rumor_stock *stock, rumor_account *account, size_t due_bytes,
                       rumor_order *order);

bool rumor_stock_has_ordered_all(const rumor_stock *stock);

/* Whether a record of that kind about that piece is to be expected from that donor. */
bool rumor_stock_expects(const rumor_stock *stock, const rumor_account *account,
                         const rumor_record *record);
void rumor_stock_note_hash(rumor_stock *stock, rumor_account *account, uint32_t piece,
                           bool is_equal);
void rumor_stock_note_piece(rumor_stock *stock, rumor_account *account, const rumor_record *record);
void rumor_stock_note_change(rumor_stock *stock, const rumor_record *record);

#endif
