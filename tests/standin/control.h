/* A stand-in for the CUDA runtime, cuBLAS and NCCL, so that the whole CUDA backend runs without a
 * GPU. It moves real data between processes, and is stricter than the real libraries: whatever
 * could hang, crash or race there ends the process here, with the rule broken.
 *
 * - Device memory cannot be read or written by the host, and host memory is no NCCL buffer.
 * - Queued work is put off until someone asks about it, so a missing wait gives wrong data.
 * - A communicator is non-blocking, holds under 32 SMs, and is used by one thread at a time. There
 *   are at most two, which launch one after the other and are aborted in one group. The thread that
 *   aborts never blocks on a stream that waits for a peer.
 * - A thread that frees memory waits for the whole device, and holds up all other CUDA calls.
 * - After joining and after each group, its state is polled before it or its stream is touched.
 * - An id serves once, and its maker lives until all have joined. Ranks have one version of NCCL,
 *   and those on one GPU differ in NCCL_HOSTID.
 * - Both ends of a transfer agree on count and type, and nothing is buffered for long.
 * - A dead or frozen peer is never reported.
 *
 * The backend's own kernels run on it (see kernels/), and so do whole jobs: point
 * $RUMOR_CUDA_LIBRARY at it. Each abort takes $RUMOR_STANDIN_ABORT_MS, and a test in C gets the
 * controls below from rumor_cuda_table("rumor_standin"). */
#ifndef RUMOR_TESTS_STANDIN_CONTROL_H
#define RUMOR_TESTS_STANDIN_CONTROL_H

#include <rumor/status.h>
#include <stdatomic.h>

/* What becomes of a join with ranks on other machines. */
enum { STANDIN_NETWORK_WORKS, STANDIN_NETWORK_REFUSES, STANDIN_NETWORK_DROPS };

typedef struct {
    /* Set by the test. */
    atomic_int version;
    atomic_bool holds_abort;   /* an abort does not return while this is set */
    atomic_bool reports_error; /* the communicator's state is an error */
    void *_Atomic held_stream; /* this stream's work does not run */
    atomic_int machine, network;

    /* Read by the test. */
    atomic_int aborts_begun;
    atomic_int connections; /* directions in which a peer has been used, since the last join */
    atomic_int collectives;
    atomic_int launches; /* of NCCL's kernels */
} rumor_standin_control;

RUMOR_API extern rumor_standin_control rumor_standin;

#endif
