# The tests for a GPU. `make gpu-bundle` gathers them in an archive that runs on another machine,
# and `make test-gpu` runs them here.
#   STAGES='demo kill'  only these; it also takes the other arguments of tests/gpu/run
GPU_BUNDLE := $(BUILD)/rumor-gpu
# The contract suites: programs that choose their device by $RUMOR_TEST_DEVICE, or whose area's
# shared files do.
DEVICE_READERS = $(shell grep -l RUMOR_TEST_DEVICE tests/unit/*/*.[ch])
GPU_SOURCES = $(sort $(filter $(UNIT_SOURCES),$(DEVICE_READERS)) $(filter $(addsuffix %,\
    $(dir $(filter-out $(UNIT_SOURCES),$(DEVICE_READERS)))),$(UNIT_SOURCES)))
GPU_PROGRAMS = $(GPU_SOURCES:%.c=$(BUILD)/%) $(SYSTEM_PROGRAMS) $(EXAMPLE_PROGRAMS) \
    $(BUILD)/tests/bench/bench_optimizer $(BUILD)/tests/bench/bench_codecs $(STANDIN_LIBRARY)

.PHONY: test-gpu gpu-bundle gpu-folder
gpu-folder:
	$(call install_deps,gpu-bundle)
	@$(MAKE) $(PARALLEL) CUDA=1 all $(GPU_PROGRAMS) $(VENV)/pyvenv.cfg
	@tests/gpu/gather $(BUILD) $(GPU_BUNDLE) $(VENV)/bin/python $(GPU_PROGRAMS)

gpu-bundle: gpu-folder
	@tests/gpu/pack $(GPU_BUNDLE) 48

test-gpu: gpu-folder
	@$(MAKE) $(PARALLEL) python-packages
	@$(VENV)/bin/python $(GPU_BUNDLE)/run $(STAGES)

# For tests/system/test_doctor.py.
GPU_FAKES := $(BUILD)/tests/gpu/libcuda.so.1 $(BUILD)/tests/gpu/libwrong-kernels.so
test-programs: $(GPU_FAKES)

$(BUILD)/tests/gpu/libcuda.so.1: $(BUILD)/obj/tests/gpu/fake_driver.o
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F) $< -o $@

$(BUILD)/tests/gpu/libwrong-kernels.so: $(BUILD)/obj/tests/gpu/wrong_kernels.o | $$(STANDIN_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) -shared $< -Wl,--no-as-needed -L$(dir $(STANDIN_LIBRARY)) -lrumor-cuda \
	    -Wl,-rpath,'$$ORIGIN/../standin' -ldl -o $@
