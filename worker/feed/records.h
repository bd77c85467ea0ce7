/* What a donor and the recipient of its feed send each other, in the link's background queue.
 *
 * In each epoch the donor says *hello*. From then on the recipient sends *orders*, and the donor
 * *shipments*: a manifest, and the *frames* that it lists, which are filled with *records*. The
 * donor keeps a frame until an order says that it has been applied, so a feed outlasts its epoch.
 */
#ifndef RUMOR_WORKER_FEED_RECORDS_H
#define RUMOR_WORKER_FEED_RECORDS_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t form;     /* of its pieces */
    uint64_t frames;   /* that it has filled since the feed began */
    uint64_t answered; /* of the things ordered since then; it has forgotten the rest */
    uint32_t began;    /* the epoch in which the feed did, or 0 if it has none to go on with */
    /* It can make a piece current whose stamp is from the first of these to the second. */
    uint32_t oldest_stamp, stamp;
    uint32_t unused;
} rumor_hello;

typedef enum {
    RUMOR_ORDER_HASHES,
    RUMOR_ORDER_PIECES,
    RUMOR_ORDER_CHANGES, /* since `stamp`, for pieces that came from another donor */
    RUMOR_ORDER_EXTRAS,
    RUMOR_ORDER_ECHO, /* which shows that all that was on its way before has come */
} rumor_order_kind;

typedef struct {
    uint32_t kind;
    uint32_t first; /* piece */
    uint32_t count;
    uint32_t stamp;
} rumor_order_item;

enum { RUMOR_ORDER_ITEMS = 16, RUMOR_SHIPMENT_FRAMES = 63 };

typedef struct {
    uint64_t applied_frames;
    /* The first orders of an epoch answer the hello, and the donor waits for them. */
    uint32_t goes_on; /* with the feed that the hello named */
    uint32_t has_more;
    uint32_t count;
    rumor_order_item items[RUMOR_ORDER_ITEMS];
    uint32_t is_busy; /* with its first step, which the donor must not wait for */
} rumor_order;

typedef struct {
    uint32_t count;
    uint32_t bytes[RUMOR_SHIPMENT_FRAMES];
} rumor_manifest;

typedef enum {
    RUMOR_RECORD_HASH,
    RUMOR_RECORD_PIECE,
    RUMOR_RECORD_CHANGE, /* of one piece; see change.h */
    RUMOR_RECORD_STAMP,  /* the pieces among so many answers have had all changes up to that one */
    RUMOR_RECORD_GAP,    /* they have missed one, and get no more */
    RUMOR_RECORD_ECHO,
    RUMOR_RECORD_OFFER,
    RUMOR_RECORD_EXTRAS, /* the next of the bytes that follow the offer */
} rumor_record_kind;

typedef struct {
    uint32_t kind;
    uint32_t piece;
    uint32_t stamp;
    uint32_t bytes; /* that follow it */
} rumor_record;

/* Records are aligned like boxes. */
static inline size_t rumor_record_padded(size_t bytes)
{
    return (bytes + sizeof(rumor_record) - 1) / sizeof(rumor_record) * sizeof(rumor_record);
}

#endif
