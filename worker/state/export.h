/* One model file out of a checkpoint, with no job and no program. */
#ifndef RUMOR_WORKER_STATE_EXPORT_H
#define RUMOR_WORKER_STATE_EXPORT_H

#include "worker/state/checkpoint.h"

typedef struct {
    const char *checkpoint; /* an output, its `checkpoints`, or one step's folder */
    const char *file;
    const char *ties; /* "NAME=OTHER,..." for further names of tensors; may be NULL */
    bool overwrites;
    bool does_without; /* the replicas whose files are missing or damaged */
} rumor_export_options;

typedef struct {
    char folder[PATH_MAX];
    uint32_t replicas; /* the fewest that any tensor's mean is of */
    bool knows_ties;
    rumor_error left_out; /* files, or a newer checkpoint; its message may be empty */
} rumor_export_report;

rumor_status rumor_export(const rumor_export_options *options, rumor_export_report *report,
                          rumor_error *err);

/* export_source.c: the files that it is made from. Zero is none. */

typedef struct {
    rumor_destination *output;
    rumor_shelf shelf;
    rumor_checkpoint checkpoint; /* in which they are the verified ones */
} rumor_export_source;

/* Close it even after a failure. */
rumor_status rumor_export_source_open(const rumor_export_options *options,
                                      rumor_export_source *source, rumor_error *left_out,
                                      rumor_error *err);
void rumor_export_source_close(rumor_export_source *source);

#endif
