/* cmocka, and assertions on calls that take `&err` as their rumor_error. */
#ifndef RUMOR_TESTS_UNIT_CHECK_H
#define RUMOR_TESTS_UNIT_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/error.h"

/* cmocka's failures never return, which the analyser cannot see. */
#define FAIL(...)                                                                                  \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        abort();                                                                                   \
    } while (0)

#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        rumor_error err = {0};                                                                     \
        if ((call) != RUMOR_OK) {                                                                  \
            FAIL("%s: %s", #call, err.message);                                                    \
        }                                                                                          \
    } while (0)

/* The call fails with `status`, and its message holds `words`. */
#define ASSERT_FAILS(call, status, words)                                                          \
    do {                                                                                           \
        rumor_error err = {0};                                                                     \
        rumor_status got = (call);                                                                 \
        if (got != (status) || err.code != got || !strstr(err.message, words)) {                   \
            FAIL("wanted %s with \"%s\", got %s: %s", rumor_status_name(status), words,            \
                 rumor_status_name(got), err.message);                                             \
        }                                                                                          \
    } while (0)

#endif
