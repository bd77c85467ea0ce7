/* `rumor-worker --doctor`: what this machine offers a worker, and whether it works. */
#ifndef RUMOR_WORKER_RUNTIME_DOCTOR_H
#define RUMOR_WORKER_RUNTIME_DOCTOR_H

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

/* The findings, as docs/reference/installing.md describes them; NULL without memory. With
 * *is_stuck, a thread still waits for a GPU, and the process must end without running its exit
 * handlers. */
json_t *rumor_doctor_examine(bool *is_stuck);

void rumor_doctor_write_text(const json_t *findings, FILE *stream);

/* Those that CUDA_VISIBLE_DEVICES leaves, usable or not. */
int rumor_doctor_count_gpus(void);

#endif
