/* Stacks, and switching between them in a way that the sanitizers can follow. */
#ifndef RUMOR_TESTS_FAKES_STACKS_H
#define RUMOR_TESTS_FAKES_STACKS_H

typedef struct fake_stack fake_stack;

/* `run` starts at the first fake_stack_enter, and never returns. */
fake_stack *fake_stack_create(void (*run)(void));
/* From the thread's own stack, to which it returns when the other is left. */
void fake_stack_enter(fake_stack *stack);
void fake_stack_leave(fake_stack *stack);
/* Whatever is on the stack is forgotten. */
void fake_stack_destroy(fake_stack *stack);

#endif
