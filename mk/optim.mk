# Where the optimizer needs more than the common rules.

# Lets the compiler take the square roots of a whole vector at once.
$(BUILD)/obj/worker/backend/cpu/optim_portable.o: RUMOR_CFLAGS += -fno-math-errno

$(BUILD)/tests/unit/optim/test_allocation: UNIT_LIBS += \
    -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign

.PHONY: test-large
test-large: $(BUILD)/tests/system/large_optimizer cuda
	$<
