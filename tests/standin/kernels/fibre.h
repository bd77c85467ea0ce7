/* Fibres: a stack for each thread of a block, and a quick switch between them.
 *
 * No sanitizer is told of a switch. None needs to be, as long as every function that is on a
 * fibre's stack during one is compiled without them, as this folder and the kernels are. */
#ifndef RUMOR_TESTS_STANDIN_KERNELS_FIBRE_H
#define RUMOR_TESTS_STANDIN_KERNELS_FIBRE_H

#include <stddef.h>

typedef struct {
    void *registers[5];
    char *stack; /* NULL for an operating system thread's own */
} standin_fibre;

/* A kernel's arguments, which each thread copies, may take 32 KB of it. */
enum { STANDIN_STACK_BYTES = 128 << 10 };

/* It runs `body`, which must not return, when it is first switched to. It is never freed. */
void standin_fibre_create(standin_fibre *fibre, void (*body)(void));

/* Returns when another fibre switches back to `from`. */
void standin_fibre_switch(standin_fibre *from, standin_fibre *to);

#endif
