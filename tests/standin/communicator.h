/* A communicator of the stand-in's NCCL, for nccl.c and nccl_calls.c. All of it needs the lock. */
#ifndef RUMOR_TESTS_STANDIN_COMMUNICATOR_H
#define RUMOR_TESTS_STANDIN_COMMUNICATOR_H

#include "tests/standin/fabric.h"
#include "tests/standin/gpu.h"

enum { MAX_MESSAGES = 1024, MAX_REDUCTIONS = 16 };

/* Every rank sends its addend to every other, and each sums them in rank order. */
typedef struct {
    void *to;
    char *addends;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t operation;
} reduction;

struct standin_comm {
    bool is_open, is_aborted;
    standin_fabric *fabric;
    int rank, size, ordinal, most_blocks;
    pthread_t caller; /* of the last join or group */
    ncclResult_t state;
    bool connected[2][STANDIN_MAX_RANKS];

    /* One group, from its first call until its kernel ends. */
    bool grouping;
    int polls_to_launch;
    int kernel; /* its number among the process's launches, or 0 while there is none */
    cudaStream_t stream;
    standin_message messages[MAX_MESSAGES];
    size_t message_count;
    reduction reductions[MAX_REDUCTIONS];
    size_t reduction_count;
};

/* Take the lock for a call that becomes part of this thread's group. */
void standin_enter_group(ncclComm_t comm, cudaStream_t stream);
ncclResult_t standin_leave_nccl(ncclResult_t result);

/* Take the group's calls as far as the other ranks allow. True when they are done. */
bool standin_run_calls(ncclComm_t comm);
void standin_forget_calls(ncclComm_t comm);

#endif
