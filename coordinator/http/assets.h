/* The dashboard's files, which mk/web.mk embeds in the program. */
#ifndef RUMOR_COORDINATOR_HTTP_ASSETS_H
#define RUMOR_COORDINATOR_HTTP_ASSETS_H

#include <stddef.h>

typedef struct {
    const char *path; /* as in a URL, such as "/index.html" */
    const char *bytes;
    size_t size;
} rumor_asset;

/* Ends with a NULL path. */
extern const rumor_asset rumor_assets[];

#endif
