# The tests for a GPU. `make gpu-bundle` gathers them in a folder that runs on another machine.
GPU_BUNDLE := $(BUILD)/gpu
# The contract suites: programs that choose their device by $RUMOR_TEST_DEVICE, or whose area's
# shared files do.
DEVICE_READERS = $(shell grep -l RUMOR_TEST_DEVICE tests/unit/*/*.[ch])
GPU_SOURCES = $(sort $(filter $(UNIT_SOURCES),$(DEVICE_READERS)) $(filter $(addsuffix %,\
    $(dir $(filter-out $(UNIT_SOURCES),$(DEVICE_READERS)))),$(UNIT_SOURCES)))
GPU_PROGRAMS = $(GPU_SOURCES:%.c=$(BUILD)/%) $(SYSTEM_PROGRAMS) $(EXAMPLE_PROGRAMS) \
    $(BENCH_PROGRAMS) $(STANDIN_LIBRARY)

.PHONY: test-gpu gpu-bundle
test-gpu: gpu-bundle
	@$(GPU_BUNDLE)/run

gpu-bundle:
	$(call install_deps,gpu-bundle)
	@$(MAKE) $(PARALLEL) CUDA=1 all $(GPU_PROGRAMS) $(VENV)/pyvenv.cfg
	@tests/gpu/bundle $(BUILD) $(GPU_BUNDLE) $(VENV)/bin/python $(GPU_PROGRAMS)
