# The optimizer's checks that need more than the common rules.
$(BUILD)/tests/unit/optim/test_allocation: UNIT_LIBS += \
    -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign

.PHONY: test-large
test-large: $(BUILD)/tests/system/large_optimizer cuda
	$<
