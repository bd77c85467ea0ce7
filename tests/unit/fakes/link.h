/* What the parts of the fake link share. */
#ifndef RUMOR_TESTS_FAKES_LINK_H
#define RUMOR_TESTS_FAKES_LINK_H

#include "tests/unit/fakes/network.h"

enum { FAKE_MOST_RANKS = 64 };
#define FAKE_BACKGROUND_TICKET (UINT64_C(1) << 63)

typedef enum { FAKE_TRANSFERS, FAKE_ALLREDUCE, FAKE_ALLGATHER } fake_posting_kind;

/* A transfer, or a part of a collective. */
typedef struct {
    rumor_transfer transfer;
    rumor_reduce_kind reduction;
    size_t element_bytes;
    bool has_moved;
} fake_piece;

typedef struct fake_posting {
    struct fake_posting *next;
    rumor_ticket ticket;
    fake_posting_kind kind;
    const Rumor__V1__Team *team;
    int64_t done_ms; /* FAKE_NEVER until all of it has moved */
    int64_t slowness_ms;
    rumor_preparation preparation;
    size_t count;
    fake_piece pieces[];
} fake_posting;

struct rumor_link {
    rumor_link *next;
    rumor_link_options options;
    uint32_t pid;
    fake_fibre *fibre;
    bool has_news;
    bool is_stopping;

    rumor_link_state state;
    uint32_t kept_epoch; /* whose connections it has not closed */
    bool has_opened;
    int64_t open_deadline_ms;
    int64_t notice_ms; /* when it will act on what has gone wrong, or 0 */
    uint32_t peer_pids[FAKE_MOST_RANKS];
    bool is_relayed[FAKE_MOST_RANKS];

    fake_posting *oldest;
    rumor_ticket issued;
    rumor_ticket last_lost;
    struct fake_errand *errands; /* the background's transfers */
    rumor_ticket last_lost_errand;
    int64_t errands_done_ms[FAKE_MOST_RANKS][2]; /* the last one's, by `is_send` */
    uint64_t sent[FAKE_MOST_RANKS];
    uint64_t received[FAKE_MOST_RANKS];
    uint64_t total_sent;
};

/* link.c */

/* NULL if that peer has hung up. */
rumor_link *fake_link_peer(const rumor_link *link, uint32_t rank);
void fake_link_alert(rumor_link *link);
int64_t fake_link_delay_ms(void);
void fake_link_count_traffic(rumor_link *from, rumor_link *to, size_t bytes);

/* background.c */

/* Finish what is due, and return when more will be. */
int64_t fake_background_advance(rumor_link *link);
void fake_background_interrupt(rumor_link *link);
rumor_status fake_background_wait(rumor_link *link, rumor_ticket ticket, int64_t deadline_ms,
                                  int32_t *pending);

/* postings.c */

/* Finish what is due, and return when more will be. */
int64_t fake_postings_advance(rumor_link *link);
void fake_postings_interrupt(rumor_link *link);

#endif
