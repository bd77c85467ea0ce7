/* The parts of rumor_spec_normalize, and the checks that they share. */
#ifndef RUMOR_COORDINATOR_PLAN_SPEC_PARTS_H
#define RUMOR_COORDINATOR_PLAN_SPEC_PARTS_H

#include <stdbool.h>

#include "coordinator/plan/spec.h"

/* Give a value to a field that has a `oneof has_FIELD`. The case is the field's number. */
#define RUMOR_SPEC_SET(message, field, value)                                                      \
    ((message)->has_##field##_case =                                                               \
         protobuf_c_message_descriptor_get_field_by_name((message)->base.descriptor, #field)->id,  \
     (message)->field = (value))

#define RUMOR_SPEC_DEFAULT(message, field, value)                                                  \
    ((message)->has_##field##_case ? (void)0 : (void)RUMOR_SPEC_SET(message, field, value))

/* Create the message that `slot` points to, if it is absent. */
rumor_status rumor_spec_ensure(rumor_arena *arena, void *slot,
                               const ProtobufCMessageDescriptor *type, rumor_error *err);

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
rumor_status rumor_spec_check_group(const char *path, const Rumor__V1__GroupSpec *group,
                                    const Rumor__V1__JobSpec *spec, rumor_error *err);

#endif
