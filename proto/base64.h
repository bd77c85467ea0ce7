/* Base64, as JSON spells `bytes` fields. */
#ifndef RUMOR_PROTO_BASE64_H
#define RUMOR_PROTO_BASE64_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The standard alphabet, padded. The caller frees it; NULL when memory runs out. */
char *rumor_base64_encode(const uint8_t *bytes, size_t size);

/* The standard or the URL alphabet, padded or not. `bytes` has room for strlen(text). */
bool rumor_base64_decode(const char *text, uint8_t *bytes, size_t *size);

#endif
