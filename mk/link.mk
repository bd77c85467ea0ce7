# What the link between workers needs: an HMAC for its handshake, and for its tests the CUDA
# backend's device and transport built against the stand-in of tests/standin/, which needs no CUDA.
COMMON_PACKAGES += nettle

STANDIN_LIBRARY := $(BUILD)/tests/standin/librumor-cuda.so
STANDIN_CPPFLAGS := -Itests/standin/include
STANDIN_SOURCES := worker/backend/cuda/device.c $(wildcard worker/backend/cuda/nccl/*.c) \
    $(wildcard tests/standin/*.c)

$(BUILD)/obj/standin/%.o: %.c | $(PROTO_HEADERS)
	$(call say,CC)
	$(Q)$(COMPILE) $(STANDIN_CPPFLAGS) -MD -MP -c $< -o $@

$(STANDIN_LIBRARY): $(patsubst %.c,$(BUILD)/obj/standin/%.o,$(STANDIN_SOURCES)) \
    $(LIBRUNTIME) $(LIBWORKER) $(LIBCOMMON)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-Bsymbolic $^ $(COMMON_LIBS) -o $@

test-programs: $(STANDIN_LIBRARY)
$(filter $(BUILD)/tests/unit/link/%,$(UNIT_PROGRAMS)): | $(STANDIN_LIBRARY)

$(BUILD)/tidy/tests/standin/%.ok: RUMOR_CPPFLAGS += $(STANDIN_CPPFLAGS)
