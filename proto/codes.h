/* Connect's error codes and HTTP statuses, for the server and its clients alike. */
#ifndef RUMOR_PROTO_CODES_H
#define RUMOR_PROTO_CODES_H

#include <rumor/status.h>

typedef struct {
    const char *name; /* such as "invalid_argument" */
    unsigned http_status;
    rumor_status status;
} rumor_code;

/* Never NULL: a failure that Connect has no word for is "internal". */
const rumor_code *rumor_code_of_status(rumor_status status);

/* What an error reply means. `name` is NULL when its body has none, as from a proxy. */
rumor_status rumor_status_of_reply(const char *name, unsigned http_status);

#endif
