/* The optimizer's passes in the compiler's own vectors, for any processor. */
#include "worker/backend/cpu/lanes_portable.h"

#include "worker/backend/cpu/optim_sweep.h"

void rumor_sweep_portable(const rumor_pass *pass, uint32_t first, uint32_t end)
{
    sweep_chunks(pass, first, end);
}
