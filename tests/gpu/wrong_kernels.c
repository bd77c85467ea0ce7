/* A backend that is the stand-in, which it is linked with, except that its optimizer skips every
 * sweep. */
#include <dlfcn.h>
#include <rumor/status.h>

#include "worker/kernels/pass.h"

RUMOR_API rumor_optim_kernels rumor_cuda_optim_kernels;

static const char *skip_sweep(void *state, const rumor_pass *pass, void *stream)
{
    (void)state, (void)pass, (void)stream;
    return NULL;
}

__attribute__((constructor)) static void copy_table(void)
{
    const rumor_optim_kernels *right = dlsym(RTLD_NEXT, "rumor_cuda_optim_kernels");
    rumor_cuda_optim_kernels = *right;
    rumor_cuda_optim_kernels.sweep = skip_sweep;
}
