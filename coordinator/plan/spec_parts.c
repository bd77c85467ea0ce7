#include "coordinator/plan/spec_parts.h"

#include <limits.h>
#include <string.h>

rumor_status rumor_spec_ensure(rumor_arena *arena, void *slot,
                               const ProtobufCMessageDescriptor *type, rumor_error *err)
{
    void **message = slot;
    *message = *message ? *message : rumor_message_new(arena, type);
    return *message ? RUMOR_OK : rumor_fail_memory(err, "the job");
}

rumor_status rumor_spec_range(const char *path, double value, double lowest, double highest,
                              rumor_error *err)
{
    if (value >= lowest && value <= highest) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_INVALID, "%s: must be from %.10g to %.10g, not %.10g", path,
                      lowest, highest, value);
}

rumor_status rumor_spec_absolute(const char *path, const char *value, rumor_error *err)
{
    if (!*value) {
        return rumor_fail(err, RUMOR_INVALID, "%s: required", path);
    }
    if (strlen(value) >= PATH_MAX) {
        return rumor_fail(err, RUMOR_INVALID, "%s: longer than %d bytes", path, PATH_MAX - 1);
    }
    if (*value != '/') {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s: '%s' is relative; give the absolute path that the workers see", path,
                          value);
    }
    return RUMOR_OK;
}

bool rumor_spec_is_dns_name(const char *name, bool dots)
{
    for (;;) {
        size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-");
        if (length == 0 || length > RUMOR_MAX_NAME_LENGTH || name[0] == '-' ||
            name[length - 1] == '-') {
            return false;
        }
        if (!dots || name[length] != '.') {
            return name[length] == '\0';
        }
        name += length + 1;
    }
}

bool rumor_spec_is_blank(const void *message)
{
    return !message || protobuf_c_message_get_packed_size(message) == 0;
}
