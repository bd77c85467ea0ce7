/* Reading a job from a JSON or YAML file. */
#ifndef RUMOR_COORDINATOR_CLI_JOB_FILE_H
#define RUMOR_COORDINATOR_CLI_JOB_FILE_H

#include <rumor/v1/job.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

/* The job as written, not yet normalised, with its paths resolved against the file's folder and
 * `data.features` read from x when that file is on this machine. "-" is standard input. Whatever is
 * wrong with the file, a missing one included, is RUMOR_INVALID and names `path`. */
rumor_status rumor_job_file_load(rumor_arena *arena, const char *path, Rumor__V1__JobSpec **out,
                                 rumor_error *err);

/* The same for text in memory, leaving its paths alone and reading no other file. */
rumor_status rumor_job_text_parse(rumor_arena *arena, const char *text, size_t size,
                                  Rumor__V1__JobSpec **out, rumor_error *err);

/* `path` made absolute against `folder` (NULL: the current one), without "." parts. It need not
 * exist. A leading "~/" is the home folder. */
rumor_status rumor_path_resolve(rumor_arena *arena, const char *folder, const char *path,
                                char **out, rumor_error *err);

enum { RUMOR_MAX_JOB_INPUTS = 5 };

typedef struct {
    const char *field; /* such as "data.train.x" */
    char **path;
} rumor_job_input;

/* The files that a job reads; a path may be empty. Returns how many. */
size_t rumor_job_inputs(Rumor__V1__JobSpec *spec, rumor_job_input inputs[RUMOR_MAX_JOB_INPUTS]);

#endif
