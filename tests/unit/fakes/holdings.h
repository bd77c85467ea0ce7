/* What each process holds, so that its end releases it as the kernel would. Memory, files and
 * mappings are counted without being asked. */
#ifndef RUMOR_TESTS_FAKES_HOLDINGS_H
#define RUMOR_TESTS_FAKES_HOLDINGS_H

#include "tests/unit/fakes/fibres.h"

/* If the calling process ends first, `release` is called while its memory is still there. */
void fake_hold(void *thing, void (*release)(void *thing, size_t size), size_t size);
void fake_let_go(void *thing, void (*release)(void *thing, size_t size));

/* Between these a fibre acts for the test, so what it allocates outlives its process. It must not
 * wait there. They nest. */
void fake_step_outside(void);
void fake_step_inside(void);

/* For the world. */
void fake_holdings_reset(void);
bool fake_is_outside(void);
/* Returns how many there were. */
size_t fake_holdings_release(fake_process *process);

#endif
