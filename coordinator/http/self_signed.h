/* The key and the self-signed certificate that a coordinator makes when it is given none. */
#ifndef RUMOR_COORDINATOR_HTTP_SELF_SIGNED_H
#define RUMOR_COORDINATOR_HTTP_SELF_SIGNED_H

#include "common/arena.h"
#include "common/error.h"
#include "proto/pin.h"

/* Both in one PEM text. */
rumor_status rumor_self_signed_make(rumor_arena *arena, const char **pem, rumor_error *err);

rumor_status rumor_self_signed_pin(const char *pem, char pin[static RUMOR_PIN_SIZE],
                                   rumor_error *err);

#endif
