/* NCCL's version and environment variables; see environment.h. */
#include "worker/transport/nccl/environment.h"

#include <limits.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/backend/cuda/backend.h"

rumor_status rumor_nccl_check_environment(rumor_error *err)
{
    if (getenv("NCCL_COMM_ID")) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "NCCL_COMM_ID is set, which would give every epoch the same "
                          "communicator id; unset it");
    }
    int version = 0;
    if (ncclGetVersion(&version) != ncclSuccess || version < RUMOR_OLDEST_NCCL) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "this process has loaded NCCL %d.%d, and recovery needs 2.26 or later; "
                          "upgrade NCCL, or the PyTorch that brought it",
                          version / 10000, version / 100 % 100);
    }
    return RUMOR_OK;
}

/* setenv may free the list of variables while another thread reads it. This puts a new list in its
 * place, and frees neither. */
rumor_status rumor_nccl_pose_as_own_host(uint32_t rank, rumor_error *err)
{
    static const char NAME[] = "NCCL_HOSTID=";
    static char variable[sizeof NAME + HOST_NAME_MAX + 32];
    static char **variables;
    if (variables) {
        return RUMOR_OK;
    }
    char **before = environ;
    size_t count = 0;
    while (before && before[count]) {
        count++;
    }
    variables = calloc(count + 2, sizeof *variables);
    if (!variables) {
        return rumor_fail_memory(err, "an environment variable");
    }
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    snprintf(variable, sizeof variable, "%s%s-%u-%d", NAME, host, rank, (int)getpid());
    char **next = variables;
    *next++ = variable;
    for (size_t i = 0; i < count && before[i]; i++) {
        if (strncmp(before[i], NAME, strlen(NAME)) != 0) {
            *next++ = before[i];
        }
    }
    __atomic_store_n(&environ, variables, __ATOMIC_RELEASE);
    return RUMOR_OK;
}
