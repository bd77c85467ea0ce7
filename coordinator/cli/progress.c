#include "coordinator/cli/progress.h"

#include <fcntl.h>
#include <math.h>
#include <pty.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/macros.h"

enum {
    FIRST_LINE_MS = 1000,
    LINE_INTERVAL_MS = 10000,
    WIDEST_BAR = 30,
    NARROWEST_BAR = 8,
    RELAYED_READS = 64,
};

static struct winsize terminal_size(void)
{
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    size.ws_col = size.ws_col ? size.ws_col : 80;
    return size;
}

void rumor_progress_open(rumor_progress *progress)
{
    *progress = (rumor_progress){.workers_fd = STDERR_FILENO, .relay_fd = -1};
    const char *terminal = getenv("TERM");
    struct termios modes;
    if (tcgetattr(STDERR_FILENO, &modes) != 0 || (terminal && strcmp(terminal, "dumb") == 0)) {
        return;
    }
    /* The real terminal turns the line ends. */
    modes.c_oflag &= ~(tcflag_t)OPOST;
    struct winsize size = terminal_size();
    if (openpty(&progress->relay_fd, &progress->workers_fd, NULL, &modes, &size) == 0) {
        fcntl(progress->relay_fd, F_SETFL, O_NONBLOCK);
    }
}

static void erase_bar(rumor_progress *progress)
{
    if (progress->bar_shown) {
        fputs("\r\033[K", stderr);
        progress->bar_shown = false;
    }
}

static void start_line(rumor_progress *progress)
{
    rumor_progress_relay(progress);
    erase_bar(progress);
    fputs(progress->line_open ? "\n" : "", stderr);
    progress->line_open = false;
}

void rumor_progress_close(rumor_progress *progress)
{
    start_line(progress);
    if (progress->relay_fd >= 0) {
        close(progress->relay_fd);
        close(progress->workers_fd);
    }
}

void rumor_progress_relay(rumor_progress *progress)
{
    /* Bounded, so that a worker that never stops writing cannot hold us here. */
    for (int i = 0; progress->relay_fd >= 0 && i < RELAYED_READS; i++) {
        char bytes[4096];
        ssize_t size = read(progress->relay_fd, bytes, sizeof bytes);
        if (size <= 0) {
            return;
        }
        erase_bar(progress);
        fwrite(bytes, 1, (size_t)size, stderr);
        progress->line_open = bytes[size - 1] != '\n';
    }
}

void rumor_progress_say(rumor_progress *progress, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    rumor_log_scrub(text);
    start_line(progress);
    fprintf(stderr, "%s\n", text);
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

void rumor_progress_format(const Rumor__V1__Job *job, char *text, size_t size)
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

static void draw_bar(rumor_progress *progress, double done, const char *text)
{
    int columns = terminal_size().ws_col - 1;
    int width = RUMOR_MIN(columns - RUMOR_MAX((int)strlen(text), 52) - 3, WIDEST_BAR);
    char bar[WIDEST_BAR + 4] = "";
    if (done >= 0 && width >= NARROWEST_BAR) {
        int filled = (int)(fmin(done, 1) * width);
        snprintf(bar, sizeof bar, "[%*s] ", width, "");
        memset(bar + 1, '#', (size_t)filled);
    }
    fprintf(stderr, "\r%s%.*s\033[K", bar, columns, text);
    progress->bar_shown = true;
}

void rumor_progress_show(rumor_progress *progress, const Rumor__V1__Job *job)
{
    char text[160];
    bool running = strcmp(job->state, "running") == 0;
    if (running) {
        rumor_progress_format(job, text, sizeof text);
    } else {
        snprintf(text, sizeof text, "%s%s%.120s", job->state, *job->reason ? ": " : "",
                 job->reason);
        rumor_log_scrub(text);
    }
    int64_t now_ms = rumor_now_ms();
    if (progress->relay_fd >= 0) {
        uint32_t total = running ? total_steps(job) : 0;
        if (!progress->line_open) {
            draw_bar(progress, total > 0 ? (double)job->progress->step / total : -1, text);
        }
    } else if (progress->next_line_ms == 0) {
        progress->next_line_ms = now_ms + FIRST_LINE_MS;
    } else if (now_ms >= progress->next_line_ms && (!running || job->progress->step > 0)) {
        rumor_progress_say(progress, "%s", text);
        progress->next_line_ms = now_ms + (running ? LINE_INTERVAL_MS : LINE_INTERVAL_MS / 2);
    }
}
