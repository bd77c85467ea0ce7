#include "coordinator/cli/display.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/spout.h"

enum {
    FIRST_LINE_MS = 1000,
    LINE_INTERVAL_MS = 10000,
    WIDEST_BAR = 30,
    NARROWEST_BAR = 8,
};

/* Also guards what a display knows of the current line. */
static pthread_mutex_t stderr_mutex = PTHREAD_MUTEX_INITIALIZER;

static struct winsize terminal_size(void)
{
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    size.ws_col = size.ws_col ? size.ws_col : 80;
    return size;
}

void rumor_display_open(rumor_display *display)
{
    const char *terminal = getenv("TERM");
    *display = (rumor_display){.has_bar = isatty(STDERR_FILENO) &&
                                          !(terminal && strcmp(terminal, "dumb") == 0)};
}

static void put(const char *text)
{
    rumor_spout_add(STDERR_FILENO, text, strlen(text));
}

static void erase_bar(rumor_display *display)
{
    if (display->bar_shown) {
        put("\r\033[K");
        display->bar_shown = false;
    }
}

static void start_line(rumor_display *display)
{
    erase_bar(display);
    if (display->line_open) {
        put("\n");
    }
    display->line_open = false;
}

void rumor_display_close(rumor_display *display)
{
    start_line(display);
    rumor_spout_drain(STDERR_FILENO);
}

void rumor_display_pass(rumor_display *display, const char *bytes, size_t size)
{
    pthread_mutex_lock(&stderr_mutex);
    erase_bar(display);
    rumor_spout_add(STDERR_FILENO, bytes, size);
    display->line_open = bytes[size - 1] != '\n';
    pthread_mutex_unlock(&stderr_mutex);
}

void rumor_display_say(rumor_display *display, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text - 1, format, arguments);
    va_end(arguments);
    rumor_log_scrub(text);
    memcpy(text + strlen(text), "\n", 2);
    pthread_mutex_lock(&stderr_mutex);
    start_line(display);
    put(text);
    pthread_mutex_unlock(&stderr_mutex);
    rumor_spout_keeps_up(STDERR_FILENO);
}

static uint32_t total_steps(const Rumor__V1__Job *job)
{
    return job->spec->model ? job->spec->train->steps : job->progress->total_steps;
}

static void print_time_left(FILE *line, double seconds)
{
    unsigned whole = (unsigned)fmin(ceil(seconds), 1e9);
    if (whole >= 3600) {
        fprintf(line, "  %u:%02u:%02u left", whole / 3600, whole / 60 % 60, whole % 60);
    } else {
        fprintf(line, "  %u:%02u left", whole / 60, whole % 60);
    }
}

void rumor_display_format(const Rumor__V1__Job *job, char *text, size_t size)
{
    const Rumor__V1__JobProgress *now = job->progress;
    uint32_t total = total_steps(job);
    *text = '\0';
    FILE *line = fmemopen(text, size, "w");
    if (!line) {
        return;
    }
    fprintf(line, "step %u", now->step);
    if (total > 0) {
        fprintf(line, "/%u", total);
    }
    if (now->has_loss_case) {
        fprintf(line, "  loss %.4g", now->loss);
    }
    if (now->steps_per_second > 0) {
        int decimals = (now->steps_per_second < 100) + (now->steps_per_second < 1);
        fprintf(line, "  %.*f steps/s", decimals, now->steps_per_second);
    }
    if (now->steps_per_second > 0 && total > now->step) {
        print_time_left(line, (total - now->step) / now->steps_per_second);
    }
    if (now->live > 0 && now->live < job->spec->workers) {
        fprintf(line, "  %u of %u workers", now->live, job->spec->workers);
    }
    fclose(line);
}

static void draw_bar(rumor_display *display, double done, const char *text)
{
    int columns = terminal_size().ws_col - 1;
    int width = RUMOR_MIN(columns - RUMOR_MAX((int)strlen(text), 52) - 3, WIDEST_BAR);
    char bar[WIDEST_BAR + 4] = "";
    if (done >= 0 && width >= NARROWEST_BAR) {
        int filled = (int)(fmin(done, 1) * width);
        snprintf(bar, sizeof bar, "[%*s] ", width, "");
        memset(bar + 1, '#', (size_t)filled);
    }
    char line[256];
    snprintf(line, sizeof line, "\r%s%.*s\033[K", bar, columns, text);
    put(line);
    display->bar_shown = true;
}

void rumor_display_show(rumor_display *display, const Rumor__V1__Job *job)
{
    if (!rumor_spout_keeps_up(STDERR_FILENO)) {
        return;
    }
    char text[160];
    bool running = strcmp(job->state, "running") == 0;
    if (running) {
        rumor_display_format(job, text, sizeof text);
    } else {
        snprintf(text, sizeof text, "%s%s%.120s", job->state, *job->reason ? ": " : "",
                 job->reason);
        rumor_log_scrub(text);
    }
    int64_t now_ms = rumor_now_ms();
    if (display->has_bar) {
        uint32_t total = running ? total_steps(job) : 0;
        pthread_mutex_lock(&stderr_mutex);
        if (!display->line_open) {
            draw_bar(display, total > 0 ? (double)job->progress->step / total : -1, text);
        }
        pthread_mutex_unlock(&stderr_mutex);
    } else if (display->next_line_ms == 0) {
        display->next_line_ms = now_ms + FIRST_LINE_MS;
    } else if (now_ms >= display->next_line_ms && (!running || job->progress->step > 0)) {
        rumor_display_say(display, "%s", text);
        display->next_line_ms = now_ms + (running ? LINE_INTERVAL_MS : LINE_INTERVAL_MS / 2);
    }
}
