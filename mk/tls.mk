# The coordinator hands renewed certificates to libmicrohttpd's own TLS library.
COORDINATOR_LIBS += $(shell pkg-config --libs gnutls)
