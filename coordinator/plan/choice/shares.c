/* Who owns how much of a fragment. Of n nodes, one that owns the share s moves 1 + (n - 2) s
 * fragments in each direction. */
#include <math.h>

#include "common/team.h"
#include "coordinator/plan/choice/choice.h"

/* Rates that differ by less may only have been measured differently. */
static const double UNEQUAL = 1.5;
enum { HALVINGS = 60 };

/* What each can own if all are to be done in that time for each byte. Returns the sum. */
static double shares_within(double seconds, const double *rates, uint32_t count, double *shares)
{
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        shares[i] = fmax(seconds * rates[i] - 1, 0) / (count - 2);
        sum += shares[i];
    }
    return sum;
}

bool rumor_choice_share_out(const double *bytes_per_second, uint32_t count, double *shares)
{
    double slowest = INFINITY;
    double fastest = 0;
    for (uint32_t i = 0; i < count; i++) {
        slowest = fmin(slowest, bytes_per_second[i]);
        fastest = fmax(fastest, bytes_per_second[i]);
    }
    if (count < 3 || !(slowest > 0) || fastest < UNEQUAL * slowest) {
        return false;
    }
    /* Beyond what keeps up with the slowest, a faster link is no reason to own more. */
    double useful[RUMOR_MOST_MESHED];
    for (uint32_t i = 0; i < count; i++) {
        useful[i] = fmin(bytes_per_second[i] / slowest, count);
    }
    double low = 0;
    double high = 2;
    for (int i = 0; i < HALVINGS; i++) {
        double middle = (low + high) / 2;
        *(shares_within(middle, useful, count, shares) < 1 ? &low : &high) = middle;
    }
    double sum = shares_within(high, useful, count, shares);
    for (uint32_t i = 0; i < count; i++) {
        shares[i] /= sum;
    }
    return true;
}
