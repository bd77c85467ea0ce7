/* What `rumor run` shows on standard error. On a terminal, a bar stays below all other output;
 * elsewhere a plain line comes now and then. */
#ifndef RUMOR_COORDINATOR_CLI_DISPLAY_H
#define RUMOR_COORDINATOR_CLI_DISPLAY_H

#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    /* On a terminal the workers write to a pseudo-terminal, whose other end is `relay_fd`, so that
     * the bar can make way for them. Elsewhere `relay_fd` is -1. */
    int workers_fd;
    int relay_fd;
    bool bar_shown;
    bool line_open; /* a worker is in the middle of a line */
    int64_t next_line_ms;
} rumor_display;

void rumor_display_open(rumor_display *display);
void rumor_display_close(rumor_display *display);

/* Pass on what the workers have written. Does not wait. */
void rumor_display_relay(rumor_display *display);
void rumor_display_say(rumor_display *display, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void rumor_display_show(rumor_display *display, const Rumor__V1__Job *job);

/* Such as "step 750/1500  loss 0.412  480 steps/s  0:02 left". */
void rumor_display_format(const Rumor__V1__Job *job, char *text, size_t size);

#endif
