/* The stand-in reads its environment once and ends a process that breaks a rule, so each case runs
 * in a child. */
#ifndef RUMOR_TESTS_UNIT_STANDIN_CHILD_H
#define RUMOR_TESTS_UNIT_STANDIN_CHILD_H

#include <cuda_runtime_api.h>
#include <stdbool.h>

/* `body` returns, or with a `rule` is ended by the stand-in with those words. */
void in_child(void (*body)(const void *argument), const void *argument, const char *rule);

/* For a child, which cmocka does not watch. */
#define CHECK(condition) ((condition) ? (void)0 : child_fail(#condition, __FILE__, __LINE__))
#define SUCCEEDS(call) CHECK((call) == cudaSuccess)
/* It also takes the error off the thread. */
#define RETURNS(call, error) CHECK((call) == (error) && cudaGetLastError() == (error))
_Noreturn void child_fail(const char *condition, const char *file, int line);

/* On the current GPU. */
cudaStream_t new_stream(void);
float *new_zeros(size_t count);
void fetch(float *to, const float *from, size_t count);

#endif
