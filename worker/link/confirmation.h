/* The signals that end a posting where an abort can look like success. A rank starts nothing after
 * it has aborted, so its signal vouches for its transfers.
 *
 * Each also tells how long those took there. Whoever began last waited for nobody, so the least of
 * the times is the route's own. */
#ifndef RUMOR_WORKER_LINK_CONFIRMATION_H
#define RUMOR_WORKER_LINK_CONFIRMATION_H

#include "worker/link/ledger.h"
#include "worker/link/posting.h"

/* The posting's operations are all done. Replace them by the next signals, if any are due. */
rumor_status rumor_confirmation_advance(rumor_posting *posting, const rumor_peers *peers,
                                        rumor_ledger *ledger, bool *is_due, rumor_error *err);

#endif
