/* Element types. Include <rumor.h> instead of this file. */
#ifndef RUMOR_DTYPE_H
#define RUMOR_DTYPE_H

/* Trainable tensors, their gradients and optimizer state take only the first three. */
typedef enum {
    RUMOR_FP32 = 0,
    RUMOR_BF16 = 1,
    RUMOR_FP16 = 2,
    RUMOR_FP64 = 3,
    RUMOR_INT64 = 4,
    RUMOR_INT32 = 5,
    RUMOR_INT16 = 6,
    RUMOR_INT8 = 7,
    RUMOR_UINT8 = 8,
    RUMOR_BOOL = 9,
    RUMOR_COMPLEX64 = 10, /* only for what the hook list_model lists */
} rumor_dtype;

#endif
