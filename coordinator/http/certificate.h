/* The certificate that the coordinator presents, which follows its files as they are renewed. */
#ifndef RUMOR_COORDINATOR_HTTP_CERTIFICATE_H
#define RUMOR_COORDINATOR_HTTP_CERTIFICATE_H

#include <microhttpd.h>

#include "common/error.h"

typedef struct rumor_certificate rumor_certificate;

/* RUMOR_INVALID unless the files hold a PEM chain and its key. */
rumor_status rumor_certificate_open(const char *chain_path, const char *key_path,
                                    rumor_certificate **out, rumor_error *err);
/* One that never changes, from a text with both. */
rumor_status rumor_certificate_adopt(const char *pem, rumor_certificate **out, rumor_error *err);
/* After every connection has been closed. Accepts NULL. */
void rumor_certificate_close(rumor_certificate *certificate);

/* The texts of the files, which libmicrohttpd needs to start. Only before the first connection. */
char *rumor_certificate_chain(const rumor_certificate *certificate);
char *rumor_certificate_key(const rumor_certificate *certificate);

/* As rumor_self_signed_pin gives it. The text follows renewals, and lasts until the close. */
const char *rumor_certificate_pin(const rumor_certificate *certificate);

/* Before a connection's handshake: give it the newest pair that was whole and matched. */
void rumor_certificate_present(rumor_certificate *certificate, struct MHD_Connection *connection);

#endif
