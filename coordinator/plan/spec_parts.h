/* The parts of rumor_spec_normalize, and the checks that they share. */
#ifndef RUMOR_COORDINATOR_PLAN_SPEC_PARTS_H
#define RUMOR_COORDINATOR_PLAN_SPEC_PARTS_H

#include <stdbool.h>

#include "coordinator/plan/spec.h"

/* Create the message that `slot` points to, if it is absent. */
rumor_status rumor_spec_ensure(rumor_arena *arena, void *slot,
                               const ProtobufCMessageDescriptor *type, rumor_error *err);

/* Whether a message is absent or sets nothing. */
bool rumor_spec_is_blank(const void *message);

/* Both ends are allowed, and NaN is not. */
rumor_status rumor_spec_range(const char *path, double value, double lowest, double highest,
                              rumor_error *err);
rumor_status rumor_spec_absolute(const char *path, const char *value, rumor_error *err);
/* As Kubernetes wants names; with `dots`, several labels. */
bool rumor_spec_is_dns_name(const char *name, bool dots);

rumor_status rumor_spec_check_launch(const Rumor__V1__JobSpec *spec, rumor_error *err);
/* These take a job whose grid and launch are in order. */
rumor_status rumor_spec_normalize_sync(rumor_arena *arena, Rumor__V1__JobSpec *spec,
                                       rumor_error *err);
/* For a sync whose other fields are in order. */
rumor_status rumor_spec_normalize_outer(rumor_arena *arena, Rumor__V1__SyncSpec *sync,
                                        rumor_error *err);
rumor_status rumor_spec_check_group(const char *path, const Rumor__V1__GroupSpec *group,
                                    const Rumor__V1__JobSpec *spec, rumor_error *err);
/* Of a normalised job. */
rumor_status rumor_spec_check_output_volume(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                            rumor_error *err);

#endif
