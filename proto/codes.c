#include "proto/codes.h"

#include <string.h>

#include "common/macros.h"

/* Where a name or a status appears twice, its first row counts. */
static const rumor_code codes[] = {
    {"internal", 500, RUMOR_INTERNAL},
    {"invalid_argument", 400, RUMOR_INVALID},
    {"failed_precondition", 400, RUMOR_PRECONDITION},
    {"unauthenticated", 401, RUMOR_UNAUTHENTICATED},
    {"permission_denied", 403, RUMOR_DENIED},
    {"not_found", 404, RUMOR_NOT_FOUND},
    {"already_exists", 409, RUMOR_EXISTS},
    {"aborted", 409, RUMOR_ABORTED},
    {"resource_exhausted", 429, RUMOR_EXHAUSTED},
    {"resource_exhausted", 429, RUMOR_NO_MEMORY},
    {"canceled", 499, RUMOR_CANCELLED},
    {"unimplemented", 501, RUMOR_UNIMPLEMENTED},
    {"unavailable", 503, RUMOR_UNAVAILABLE},
    {"unavailable", 503, RUMOR_IO},
    {"deadline_exceeded", 504, RUMOR_TIMEOUT},
};

const rumor_code *rumor_code_of_status(rumor_status status)
{
    for (size_t i = 0; i < RUMOR_COUNT(codes); i++) {
        if (codes[i].status == status) {
            return &codes[i];
        }
    }
    return &codes[0];
}

rumor_status rumor_status_of_reply(const char *name, unsigned http_status)
{
    for (size_t i = 0; name && i < RUMOR_COUNT(codes); i++) {
        if (strcmp(codes[i].name, name) == 0) {
            return codes[i].status;
        }
    }
    /* Something in between answered. Its 404 or 400 says nothing about the job or the worker, and
     * an ingress gives one while the coordinator is away. */
    switch (http_status) {
    case 401:
        return RUMOR_UNAUTHENTICATED;
    case 403:
        return RUMOR_DENIED;
    default:
        return RUMOR_UNAVAILABLE;
    }
}
