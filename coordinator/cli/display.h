/* What a launcher shows on standard error. On a terminal, a bar stays below all other output;
 * elsewhere a plain line comes now and then. */
#ifndef RUMOR_COORDINATOR_CLI_DISPLAY_H
#define RUMOR_COORDINATOR_CLI_DISPLAY_H

#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool has_bar;
    bool bar_shown;
    bool line_open; /* a worker is in the middle of a line */
    int64_t next_line_ms;
} rumor_display;

void rumor_display_open(rumor_display *display);
void rumor_display_close(rumor_display *display);

/* What a worker has written, from any thread, which should then drain the spout. */
void rumor_display_pass(rumor_display *display, const char *bytes, size_t size);
void rumor_display_say(rumor_display *display, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void rumor_display_show(rumor_display *display, const Rumor__V1__Job *job);

/* Such as "step 750/1500  loss 0.412  480 steps/s  0:02 left". */
void rumor_display_format(const Rumor__V1__Job *job, char *text, size_t size);

#endif
