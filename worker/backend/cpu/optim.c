/* The optimizer's kernels on the CPU: choosing an instruction set, and sharing chunks out. */
#include "worker/backend/cpu/optim.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include "common/macros.h"
#include "worker/backend/cpu/optim_pool.h"

#define RUMOR_INLINE static inline
#include "worker/kernels/factors.h"

enum {
    CHUNKS_PER_CLAIM = 16,
    CHUNKS_PER_THREAD = 32, /* with fewer, waking a thread costs more than it saves */
};

typedef void sweep_function(const rumor_pass *pass, uint32_t first, uint32_t end);

typedef struct {
    const char *name;
    sweep_function *sweep;
    const rumor_cpu_codec *codec;
    bool usable;
} instruction_set;

typedef struct {
    instruction_set set;
    rumor_pool *pool;
    rumor_report report;
} cpu_state;

typedef struct {
    const instruction_set *set;
    const rumor_pass *pass;
    atomic_uint next_chunk;
} shared_sweep;

/* The widest that the processor has, unless $RUMOR_SIMD names another. */
static const char *choose_set(instruction_set *out)
{
    const instruction_set sets[] = {
#ifdef __x86_64__
        {"avx512", rumor_sweep_avx512, &rumor_codec_avx512,
         __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")},
        {"avx2", rumor_sweep_avx2, &rumor_codec_avx2, __builtin_cpu_supports("avx2")},
#endif
        {"portable", rumor_sweep_portable, &rumor_codec_portable, true},
    };
    const char *wanted = getenv("RUMOR_SIMD");
    for (size_t i = 0; i < RUMOR_COUNT(sets); i++) {
        if (sets[i].usable && (!wanted || !*wanted || strcmp(wanted, sets[i].name) == 0)) {
            *out = sets[i];
            return NULL;
        }
    }
    return "RUMOR_SIMD must be avx512, avx2 or portable, and one that this processor has";
}

/* Setting the whole mode makes every thread round alike. Returns the caller's. */
static unsigned int enter_mode(bool flushes_denormals)
{
#ifdef __x86_64__
    unsigned int caller_mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | (flushes_denormals ? _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON : 0));
    return caller_mode;
#else
    (void)flushes_denormals;
    return 0;
#endif
}

static void leave_mode(unsigned int caller_mode)
{
#ifdef __x86_64__
    _mm_setcsr(caller_mode);
    _mm_sfence(); /* streaming stores are ordered by nothing else */
#else
    (void)caller_mode;
#endif
}

static const char *cpu_open(int ordinal, uint32_t threads, uint32_t chunk_count,
                            rumor_kernel_context *context)
{
    (void)ordinal;
    cpu_state *state = calloc(1, sizeof *state);
    if (!state) {
        return "out of memory";
    }
    context->state = state;
    context->report = &state->report;
    uint32_t useful = RUMOR_MIN(threads, chunk_count / CHUNKS_PER_THREAD);
    state->pool = rumor_pool_create(useful > 1 ? useful - 1 : 0);
    const char *failure = state->pool ? choose_set(&state->set) : "cannot start threads";
    context->name = state->set.name;
    return failure;
}

static void cpu_close(rumor_kernel_context *context)
{
    cpu_state *state = context->state;
    if (state) {
        rumor_pool_destroy(state->pool);
    }
    free(state);
}

static const char *cpu_upload(void *state, void *to, const void *from, size_t bytes, void *stream)
{
    (void)state, (void)stream;
    memcpy(to, from, bytes);
    return NULL;
}

static const char *cpu_prepare(void *state, const rumor_pass *pass, void *stream)
{
    (void)state, (void)stream;
    for (uint32_t i = 0; i < pass->tables.part_count; i++) {
        rumor_prepare_part(pass, i);
    }
    return NULL;
}

static void sweep_chunks(const instruction_set *set, const rumor_pass *pass, uint32_t first,
                         uint32_t end)
{
    if (pass->blocks.work == RUMOR_BLOCKS_NONE) {
        set->sweep(pass, first, end);
        return;
    }
    for (uint32_t chunk = first; chunk < end; chunk++) {
        if (pass->updates) {
            set->sweep(pass, chunk, chunk + 1);
        }
        set->codec->sweep(pass, chunk);
    }
}

static void claim_chunks(void *context)
{
    shared_sweep *shared = context;
    const rumor_range *range = &shared->pass->range;
    uint32_t end = range->first_chunk + range->chunk_count;
    /* The moments of an idle weight decay into denormals, which are many times slower. */
    unsigned int caller_mode = enter_mode(true);
    for (;;) {
        uint32_t first = atomic_fetch_add(&shared->next_chunk, CHUNKS_PER_CLAIM);
        if (first >= end) {
            break;
        }
        sweep_chunks(shared->set, shared->pass, first, RUMOR_MIN(first + CHUNKS_PER_CLAIM, end));
    }
    leave_mode(caller_mode);
}

static const char *cpu_sweep(void *state, const rumor_pass *pass, void *stream)
{
    (void)stream;
    cpu_state *cpu = state;
    shared_sweep shared = {.set = &cpu->set, .pass = pass, .next_chunk = pass->range.first_chunk};
    rumor_pool_run(cpu->pool, claim_chunks, &shared);
    return NULL;
}

static const char *cpu_sum(void *state, const rumor_tables *tables, uint32_t first, uint32_t count,
                           void *stream)
{
    (void)state, (void)stream;
    for (uint32_t i = first; i < first + count; i++) {
        const rumor_segment *segment = &tables->segments[i];
        const rumor_sums *partials = tables->partials + segment->first_chunk;
        for (int sum = 0; sum < RUMOR_SUM_COUNT; sum++) {
            double total = 0;
            for (uint32_t chunk = 0; chunk < segment->chunk_count; chunk++) {
                total += partials[chunk].of[sum];
            }
            tables->totals[segment->total].of[sum] = (float)total;
        }
    }
    return NULL;
}

static const char *cpu_finish(void *state, const rumor_pass *pass, void *stream)
{
    (void)state, (void)stream;
    rumor_finish_pass(pass);
    return NULL;
}

/* It keeps denormals, as a GPU does. */
static const char *cpu_recode(int ordinal, const rumor_recoding *recoding, void *stream)
{
    (void)ordinal, (void)stream;
    instruction_set set;
    const char *failure = choose_set(&set);
    if (!failure) {
        unsigned int caller_mode = enter_mode(false);
        set.codec->recode(recoding);
        leave_mode(caller_mode);
    }
    return failure;
}

const rumor_optim_kernels rumor_cpu_optim_kernels = {
    .open = cpu_open,
    .close = cpu_close,
    .upload = cpu_upload,
    .prepare = cpu_prepare,
    .sweep = cpu_sweep,
    .sum = cpu_sum,
    .finish = cpu_finish,
    .recode = cpu_recode,
};
