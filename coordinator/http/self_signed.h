/* Self-signed certificates: making one, and the pin by which one is trusted. */
#ifndef RUMOR_COORDINATOR_HTTP_SELF_SIGNED_H
#define RUMOR_COORDINATOR_HTTP_SELF_SIGNED_H

#include "common/arena.h"
#include "common/error.h"
#include "proto/pin.h"

/* A certificate and its key, in one PEM text. */
rumor_status rumor_self_signed_make(rumor_arena *arena, const char **pem, rumor_error *err);

/* The pin of a chain's first certificate if that signed itself, and otherwise "": an issuer may
 * renew the others with a new key at any time. */
void rumor_self_signed_pin(const char *pem, char pin[static RUMOR_PIN_SIZE]);

#endif
