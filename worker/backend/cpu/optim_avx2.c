/* The optimizer's passes in AVX2. */
#include "worker/backend/cpu/optim.h"

#ifdef __x86_64__
#include "worker/backend/cpu/lanes_avx2.h"

#include "worker/backend/cpu/optim_sweep.h"

TARGET void rumor_sweep_avx2(const rumor_pass *pass, uint32_t first, uint32_t end)
{
    sweep_chunks(pass, first, end);
}
#endif
