# What the link between workers needs: an HMAC for its handshake.
COMMON_PACKAGES += nettle
