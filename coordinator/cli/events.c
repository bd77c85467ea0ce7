/* `rumor events`: what has happened in a job, and what goes on happening. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/files.h"
#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/watch.h"
#include "coordinator/plan/lists.h"
#include "proto/json.h"

typedef struct {
    bool follow;
} events_options;

static rumor_status fetch_after(rumor_remote *remote, uint32_t id,
                                Rumor__V1__ListEventsResponse *all, rumor_error *err)
{
    Rumor__V1__ListEventsRequest request = RUMOR__V1__LIST_EVENTS_REQUEST__INIT;
    request.name = (char *)remote->operand;
    request.after = id;
    do {
        Rumor__V1__ListEventsResponse *page = NULL;
        RUMOR_TRY(rumor_remote_call(remote, "ListEvents", &request, (void *)&page, err));
        for (size_t i = 0; i < page->n_events; i++) {
            Rumor__V1__Event **added =
                rumor_append(&remote->arena, &all->events, &all->n_events, sizeof *added);
            if (!added) {
                return rumor_fail_memory(err, "the list of events");
            }
            *added = page->events[i];
        }
        request.page_token = page->next_page_token;
    } while (*request.page_token);
    return RUMOR_OK;
}

static void print_line(const Rumor__V1__Event *event)
{
    time_t seconds = (time_t)event->time;
    struct tm local = {0};
    char when[32];
    localtime_r(&seconds, &local);
    strftime(when, sizeof when, "%Y-%m-%d %H:%M:%S", &local);
    rumor_log_scrub(event->kind);
    rumor_log_scrub(event->message);
    printf("%s  %-12s  %s\n", when, event->kind, event->message);
    for (const char *line = event->detail; *line;) {
        size_t length = strcspn(line, "\n");
        printf("    | %.*s\n", (int)length, line);
        line += length + (line[length] == '\n');
    }
}

/* `context` is the id of the last event that was printed. */
static rumor_status print_new(rumor_remote *remote, void *context, rumor_error *err)
{
    uint32_t *last = context;
    Rumor__V1__ListEventsResponse news = RUMOR__V1__LIST_EVENTS_RESPONSE__INIT;
    RUMOR_TRY(fetch_after(remote, *last, &news, err));
    for (size_t i = 0; i < news.n_events && !ferror(stdout); i++) {
        if (!remote->json) {
            print_line(news.events[i]);
        } else if (rumor_json_stream(news.events[i], false, stdout)) {
            putchar('\n');
        } else if (!ferror(stdout)) {
            return rumor_fail_memory(err, "the JSON output");
        }
        *last = news.events[i]->id;
    }
    return fflush(stdout) == 0 && !ferror(stdout)
               ? RUMOR_OK
               : rumor_file_fail("write to", "standard output", err);
}

static rumor_status show(rumor_remote *remote, rumor_error *err)
{
    const events_options *options = remote->options;
    uint32_t last = 0;
    if (options->follow) {
        /* Each look at the job comes before its events are read, so none of an end is missed. */
        Rumor__V1__Job *job;
        return rumor_watch(remote, print_new, &last, &job, err);
    }
    if (!remote->json) {
        return print_new(remote, &last, err);
    }
    Rumor__V1__ListEventsResponse all = RUMOR__V1__LIST_EVENTS_RESPONSE__INIT;
    RUMOR_TRY(fetch_after(remote, last, &all, err));
    return rumor_cli_print_json(&all, err);
}

int rumor_command_events(int argc, char **argv)
{
    events_options options = {0};
    const rumor_flag flags[] = {
        {"follow", NULL, "Go on until the job ends; with --json, a document an event",
         .on = &options.follow, .letter = 'f'},
    };
    const rumor_remote_command command = {"NAME",
                                          "Show a job's events, oldest first.",
                                          show,
                                          flags,
                                          RUMOR_COUNT(flags),
                                          "[--follow]",
                                          &options};
    return rumor_remote_main(&command, argc, argv);
}
