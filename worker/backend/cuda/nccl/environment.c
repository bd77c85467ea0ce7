/* NCCL's version and environment variables; see environment.h. */
#include "worker/backend/cuda/nccl/environment.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OLDEST_VERSION = 22600 };

static bool is_loopback(const char *advertise)
{
    return strncmp(advertise, "127.", 4) == 0 || strncmp(advertise, "[::1]", 5) == 0 ||
           strcmp(advertise, "::1") == 0 || strcmp(advertise, "localhost") == 0;
}

/* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
static rumor_status pose_as_own_host(const rumor_link_options *options, rumor_error *err)
{
    char host[256] = "";
    char id[sizeof host + 32];
    gethostname(host, sizeof host - 1);
    snprintf(id, sizeof id, "%s-%u-%d", host, options->rank, (int)getpid());
    if (setenv("NCCL_HOSTID", id, 0) != 0 ||
        (is_loopback(options->advertise) && setenv("NCCL_SOCKET_IFNAME", "lo", 0) != 0)) {
        return rumor_fail_memory(err, "an environment variable");
    }
    return RUMOR_OK;
}

rumor_status rumor_nccl_set_up_environment(const rumor_link_options *options, rumor_error *err)
{
    if (getenv("NCCL_COMM_ID")) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "NCCL_COMM_ID is set, which would give every epoch the same "
                          "communicator id; unset it");
    }
    int version = 0;
    if (ncclGetVersion(&version) != ncclSuccess || version < OLDEST_VERSION) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "this process has loaded NCCL %d.%d, and recovery needs 2.26 or later; "
                          "upgrade NCCL, or the PyTorch that brought it",
                          version / 10000, version / 100 % 100);
    }
    return options->shares_gpu ? pose_as_own_host(options, err) : RUMOR_OK;
}
