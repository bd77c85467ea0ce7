/* What joins the ranks of one stand-in communicator: shared memory, with a small pipe each way
 * between any two. It knows nothing of who is alive. */
#ifndef RUMOR_TESTS_STANDIN_FABRIC_H
#define RUMOR_TESTS_STANDIN_FABRIC_H

#include <nccl.h>
#include <stdbool.h>
#include <stdint.h>

enum { STANDIN_MAX_RANKS = 16, STANDIN_NAME_BYTES = 160 };

/* What the ranks compare when they join. */
typedef struct {
    char host_id[STANDIN_NAME_BYTES]; /* the host that NCCL takes it to be on */
    char gpu[STANDIN_NAME_BYTES];
    int version;
    int most_blocks;
    int machine, network; /* as in rumor_standin_control */
} standin_member;

typedef struct standin_fabric standin_fabric;

typedef struct {
    int peer;
    bool is_send;
    uint64_t shape; /* the call, its type and its count, on which both ends must agree */
    uint64_t shape_received;
    char *data;
    size_t bytes;
    size_t moved;
} standin_message;

void standin_fabric_create(ncclUniqueId *id);
/* NULL if the id's maker is gone. */
standin_fabric *standin_fabric_join(const ncclUniqueId *id, int rank, const standin_member *member);
void standin_fabric_leave(standin_fabric *fabric);

/* In progress until all have joined. Invalid, with the reason in `why`, if they do not fit. */
ncclResult_t standin_fabric_state(const standin_fabric *fabric, int own, int size,
                                  const char **why);

/* Move all messages as far as the pipes allow, in order for each pipe. True when all are done. */
bool standin_fabric_move(standin_fabric *fabric, int rank, standin_message *messages, size_t count);

#endif
