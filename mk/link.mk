# What the link between workers needs: an HMAC for its handshake, and the stand-in for its tests.
COMMON_PACKAGES += nettle

$(filter $(BUILD)/tests/unit/link/%,$(UNIT_PROGRAMS)): | $(STANDIN_LIBRARY)
