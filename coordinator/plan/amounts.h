/* Sizes, rates and times in the units that people read and type. */
#ifndef RUMOR_COORDINATOR_PLAN_AMOUNTS_H
#define RUMOR_COORDINATOR_PLAN_AMOUNTS_H

#include "common/error.h"

typedef struct {
    char text[32];
} rumor_amount;

/* "1.5 MB", "940 Mbit/s" and "50 ms". */
rumor_amount rumor_in_bytes(double bytes);
rumor_amount rumor_in_bits_a_second(double bytes_per_second);
rumor_amount rumor_in_seconds(double seconds);

/* Each takes a number above 0 with a unit. `what` starts the error, as in "--bandwidth". */

/* "1Gbit", "100 Mbps", "10G", "12.5MB/s" or "1GiB/s". Only a capital B or "byte" means bytes. */
rumor_status rumor_read_rate(const char *what, const char *text, double *bytes_per_second,
                             rumor_error *err);
/* "0.5", "0.5s", "500ms", "80us" or "2min". */
rumor_status rumor_read_seconds(const char *what, const char *text, double *seconds,
                                rumor_error *err);
/* A time that may also be 0. */
rumor_status rumor_read_delay(const char *what, const char *text, double *seconds,
                              rumor_error *err);
/* "124M", "7B", "1.3e9" or "50k". */
rumor_status rumor_read_count(const char *what, const char *text, double *count, rumor_error *err);

#endif
