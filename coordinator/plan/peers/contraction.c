/* The contraction of a list of edges, from products with vectors alone.
 *
 * A period P keeps the sum of a vector, and its powers tend to L = limit * ones', where P keeps
 * `limit` as it is. The contraction is the root of the largest eigenvalue of (P - L)' (P - L),
 * which the Lanczos iteration finds. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "common/macros.h"
#include "common/random.h"
#include "coordinator/plan/peers/edge_list.h"

enum {
    WORK_LIMIT = 1 << 26, /* edges and nodes that one iteration may visit in all */
    FEWEST_STEPS = 16,
    MOST_LANCZOS_STEPS = 2000,
    BISECTIONS = 100,
};

struct problem {
    const rumor_edge_list *list;
    double *flows; /* one for each edge */
    double *limit;
    size_t affordable_steps;
};

struct tridiagonal {
    double diagonal[MOST_LANCZOS_STEPS];
    double beside[MOST_LANCZOS_STEPS]; /* between row i and the next */
    size_t size;
};

static double dot(const double *a, const double *b, uint32_t count)
{
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

/* x = P x. All of a round's flows are taken from the values before it. */
static void apply_period(const struct problem *problem, double *x)
{
    const rumor_listed_edge *edges = problem->list->edges;
    const size_t count = problem->list->count;
    for (size_t start = 0, end = 0; start < count; start = end) {
        for (; end < count && edges[end].round == edges[start].round; end++) {
            problem->flows[end] = edges[end].weight * x[edges[end].ends[RUMOR_SENDS]];
        }
        for (size_t i = start; i < end; i++) {
            x[edges[i].ends[RUMOR_SENDS]] -= problem->flows[i];
            x[edges[i].ends[RUMOR_RECEIVES]] += problem->flows[i];
        }
    }
}

/* x = P' x. */
static void apply_transposed(const struct problem *problem, double *x)
{
    const rumor_listed_edge *edges = problem->list->edges;
    for (size_t end = problem->list->count, start = end; end > 0; end = start) {
        for (; start > 0 && edges[start - 1].round == edges[end - 1].round; start--) {
            const rumor_listed_edge *edge = &edges[start - 1];
            problem->flows[start - 1] =
                edge->weight * (x[edge->ends[RUMOR_RECEIVES]] - x[edge->ends[RUMOR_SENDS]]);
        }
        for (size_t i = start; i < end; i++) {
            x[edges[i].ends[RUMOR_SENDS]] += problem->flows[i];
        }
    }
}

static void find_limit(const struct problem *problem, double *before)
{
    const uint32_t nodes = problem->list->nodes;
    for (uint32_t i = 0; i < nodes; i++) {
        problem->limit[i] = 1.0 / nodes;
    }
    double moved = 1;
    for (size_t step = 0; step < problem->affordable_steps && moved > 4 * DBL_EPSILON; step++) {
        memcpy(before, problem->limit, nodes * sizeof *before);
        apply_period(problem, problem->limit);
        moved = 0;
        for (uint32_t i = 0; i < nodes; i++) {
            moved += fabs(problem->limit[i] - before[i]);
        }
    }
}

/* x = (P - L)' (P - L) x, using P - L = P (1 - L). */
static void apply_square(const struct problem *problem, double *x)
{
    const uint32_t nodes = problem->list->nodes;
    double sum = 0;
    for (uint32_t i = 0; i < nodes; i++) {
        sum += x[i];
    }
    for (uint32_t i = 0; i < nodes; i++) {
        x[i] -= sum * problem->limit[i];
    }
    apply_period(problem, x);
    apply_transposed(problem, x);
    const double share = dot(problem->limit, x, nodes);
    for (uint32_t i = 0; i < nodes; i++) {
        x[i] -= share;
    }
}

/* `vectors` has room for three. Lost orthogonality repeats eigenvalues but adds no larger one. */
static void lanczos(const struct problem *problem, double *vectors, struct tridiagonal *out)
{
    const uint32_t nodes = problem->list->nodes;
    double *previous = vectors;
    double *current = previous + nodes;
    double *next = current + nodes;
    uint64_t seed = 1;
    for (uint32_t i = 0; i < nodes; i++) {
        current[i] = 0;
        next[i] = rumor_random_unit(&seed) - 0.5;
    }
    const size_t steps = RUMOR_MIN(problem->affordable_steps / 2, MOST_LANCZOS_STEPS);
    double length = sqrt(dot(next, next, nodes));
    double largest = 0;
    while (out->size < steps && length > RUMOR_NEGLIGIBLE * (largest + RUMOR_NEGLIGIBLE)) {
        for (uint32_t i = 0; i < nodes; i++) {
            previous[i] = current[i];
            current[i] = next[i] = next[i] / length;
        }
        apply_square(problem, next);
        const double along = dot(next, current, nodes);
        for (uint32_t i = 0; i < nodes; i++) {
            next[i] -= along * current[i] + length * previous[i];
        }
        length = sqrt(dot(next, next, nodes));
        largest = fmax(largest, along);
        out->diagonal[out->size] = along;
        out->beside[out->size++] = length;
    }
}

/* All eigenvalues are below `bound` when bound - matrix has only positive pivots. */
static bool is_upper_bound(const struct tridiagonal *matrix, double bound)
{
    double carried = 0;
    for (size_t i = 0; i < matrix->size; i++) {
        double pivot = bound - matrix->diagonal[i] - carried;
        if (pivot <= 0) {
            return false;
        }
        carried = matrix->beside[i] * matrix->beside[i] / pivot;
    }
    return true;
}

static double largest_eigenvalue(const struct tridiagonal *matrix, double high)
{
    double low = 0;
    for (int i = 0; i < BISECTIONS; i++) {
        double middle = (low + high) / 2;
        *(is_upper_bound(matrix, middle) ? &high : &low) = middle;
    }
    return low;
}

rumor_status rumor_edges_contraction(const rumor_edge_list *list, double *contraction,
                                     rumor_error *err)
{
    rumor_arena scratch = {0};
    const struct problem problem = {
        .list = list,
        .flows = RUMOR_NEW(&scratch, double, list->count),
        .limit = RUMOR_NEW(&scratch, double, list->nodes),
        .affordable_steps = FEWEST_STEPS + WORK_LIMIT / (list->count + list->nodes),
    };
    double *vectors = RUMOR_NEW(&scratch, double, 3 * (size_t)list->nodes);
    struct tridiagonal *matrix = RUMOR_NEW(&scratch, struct tridiagonal, 1);
    const bool allocated = problem.flows && problem.limit && vectors && matrix;
    if (allocated) {
        find_limit(&problem, vectors);
        lanczos(&problem, vectors, matrix);
        /* No column of P - L is longer than the root of 2. */
        *contraction = sqrt(largest_eigenvalue(matrix, 2.0 * list->nodes));
    }
    rumor_arena_free(&scratch);
    return allocated ? RUMOR_OK : rumor_fail_memory(err, "the spectrum of a schedule");
}
