/* A pin names a coordinator's key as curl does: "sha256//" and the key's hash in base64. */
#ifndef RUMOR_PROTO_PIN_H
#define RUMOR_PROTO_PIN_H

#include <stdbool.h>
#include <stdint.h>

#define RUMOR_PIN_PREFIX "sha256//"

enum { RUMOR_PIN_HASH_BYTES = 32, RUMOR_PIN_SIZE = sizeof RUMOR_PIN_PREFIX + 44 };

bool rumor_pin_is_valid(const char *text);

/* A coordinator tells its pin to this machine on an abstract Unix socket, which is named after its
 * port and goes when it does. Returns that socket, or -1. */
int rumor_pin_listen(uint16_t port);
/* When the socket is readable. */
void rumor_pin_tell(int listener, const char *pin);
/* The pin of the coordinator at this machine's port, if this user or root runs it. */
bool rumor_pin_ask(uint16_t port, char pin[static RUMOR_PIN_SIZE]);

#endif
