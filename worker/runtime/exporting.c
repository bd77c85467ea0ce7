#include "worker/runtime/exporting.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "worker/state/export.h"

enum { EXIT_USAGE = 2 };

static bool read_words(int count, char **words, rumor_export_options *options)
{
    if (count < 2) {
        return false;
    }
    *options = (rumor_export_options){.checkpoint = words[0], .file = words[1]};
    for (int i = 2; i < count; i++) {
        if (strcmp(words[i], "--force") == 0) {
            options->overwrites = true;
        } else if (strcmp(words[i], "--partial") == 0) {
            options->does_without = true;
        } else if (strcmp(words[i], "--tie") == 0 && i + 1 < count) {
            options->ties = words[++i];
        } else {
            return false;
        }
    }
    return true;
}

int rumor_exporting_main(int count, char **words)
{
    rumor_export_options options;
    if (!read_words(count, words, &options)) {
        fputs("rumor-worker: use 'rumor export'\n", stderr);
        return EXIT_USAGE;
    }
    rumor_export_report report;
    rumor_error err;
    rumor_status status = rumor_export(&options, &report, &err);
    if (status != RUMOR_OK) {
        fprintf(stderr, "rumor: %s\n", err.message);
        return status == RUMOR_INVALID || status == RUMOR_EXISTS ? EXIT_USAGE : EXIT_FAILURE;
    }
    if (*report.left_out.message) {
        fprintf(stderr, "rumor: %s\n", report.left_out.message);
    }
    if (!report.knows_ties && !options.ties) {
        fputs("rumor: this checkpoint does not name tied weights; if load_state_dict misses any, "
              "add --tie NAME=OTHER\n",
              stderr);
    }
    printf("wrote %s: the mean of %u replica%s in %s\n", options.file, report.replicas,
           report.replicas == 1 ? "" : "s", report.folder);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
