/* Making and comparing secrets. */
#ifndef RUMOR_COORDINATOR_SERVICE_SECRET_H
#define RUMOR_COORDINATOR_SERVICE_SECRET_H

#include <stdbool.h>

#include "common/error.h"

enum { RUMOR_SECRET_LENGTH = 32 };

/* 128 bits from the kernel, in hexadecimal. */
rumor_status rumor_secret_make(char secret[static RUMOR_SECRET_LENGTH + 1], rumor_error *err);

/* Takes a time that depends only on the lengths. `secret` is not empty. */
bool rumor_secret_matches(const char *secret, const char *offered);

#endif
