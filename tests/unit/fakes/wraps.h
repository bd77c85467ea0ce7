/* A line `WRAPS(name);` makes the linker send the test program's calls of `name` to __wrap_name,
 * which can reach the original as __real_name. mk/fakes.mk collects those lines. */
#ifndef RUMOR_TESTS_FAKES_WRAPS_H
#define RUMOR_TESTS_FAKES_WRAPS_H

#define WRAPS(name) __typeof__(name) __wrap_##name, __real_##name

#endif
