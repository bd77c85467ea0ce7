/* How every Rumor call reports failure. Include <rumor.h> instead of this file. */
#ifndef RUMOR_STATUS_H
#define RUMOR_STATUS_H

#define RUMOR_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    RUMOR_OK = 0,
    RUMOR_INVALID = 1,
    RUMOR_NO_MEMORY = 2,
    RUMOR_NOT_FOUND = 3,
    RUMOR_EXISTS = 4,
    RUMOR_PRECONDITION = 5,
    RUMOR_UNAUTHENTICATED = 6,
    RUMOR_DENIED = 7,
    RUMOR_EXHAUSTED = 8,
    RUMOR_UNAVAILABLE = 9,
    RUMOR_TIMEOUT = 10,
    RUMOR_ABORTED = 11,
    RUMOR_UNIMPLEMENTED = 12,
    RUMOR_INTERNAL = 13,
    RUMOR_IO = 14,
    RUMOR_DEVICE = 15,
    RUMOR_INTERRUPTED = 16, /* the epoch changed under a transfer; go on with the next step */
    RUMOR_ENDED = 17,       /* the job succeeded without this worker */
    RUMOR_CANCELLED = 18,   /* the job was cancelled, or this worker was asked to stop */
} rumor_status;

/* Owned by the caller and written only on failure. Every `err` argument may be NULL. */
typedef struct {
    rumor_status code;
    char message[1020];
} rumor_error;

/* The status in lower case, such as "not_found". */
RUMOR_API const char *rumor_status_name(rumor_status status);

#ifdef __cplusplus
}
#endif

#endif
