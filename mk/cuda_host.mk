# The whole CUDA backend, kernels included, built for the host against the stand-in of
# tests/standin/. It needs g++ and no CUDA.
STANDIN_LIBRARY := $(BUILD)/tests/standin/librumor-cuda.so
STANDIN_CPPFLAGS := -Itests/standin/include
standin_objects_of = $(patsubst %,$(BUILD)/obj/standin/%.o,$(1:.c=))
STANDIN_RUNTIME := $(call standin_objects_of,$(call sources_in,tests/standin))
STANDIN_BACKEND := $(call standin_objects_of,\
    $(sort $(shell find $(CUDA_FOLDERS) -name '*.c' -o -name '*.cu')))

KERNEL_LANGUAGE := -x c++ -std=c++17 -include cuda_runtime.h
# No sanitizer's library is linked for these: the stand-in's cuda_runtime.h takes their calls.
KERNEL_CHECKS := -fsanitize=thread,alignment,bounds -fno-sanitize-recover=all \
    --param tsan-instrument-func-entry-exit=0
# g++ passes over "#pragma unroll", and so over the constants that only it uses.
KERNEL_FLAGS := -O3 -fPIC -fvisibility=hidden -fno-exceptions -ffp-contract=off -fno-math-errno \
    -fno-strict-aliasing -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-unused-variable

$(BUILD)/obj/standin/%.o: %.c | $(PROTO_HEADERS)
	$(call say,CC)
	$(Q)$(COMPILE) $(STANDIN_CPPFLAGS) $(FIBRE_FLAGS) -MD -MP -c $< -o $@

# See tests/standin/kernels/fibre.h.
$(BUILD)/obj/standin/tests/standin/kernels/%.o: FIBRE_FLAGS := -O2 -fno-sanitize=all

$(BUILD)/obj/standin/%.cu.o: %.cu | $(PROTO_HEADERS)
	$(call say,CXX)
	$(Q)$(CXX) $(RUMOR_CPPFLAGS) $(STANDIN_CPPFLAGS) $(CPPFLAGS) $(filter -g%,$(CFLAGS)) \
	    $(KERNEL_LANGUAGE) $(KERNEL_FLAGS) $(KERNEL_CHECKS) -MD -MP -c $< -o $@

# It keeps to its own CUDA calls in a process that has loaded the real ones.
$(STANDIN_LIBRARY): $(STANDIN_BACKEND) $(STANDIN_RUNTIME) $(LIBCOMMON)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-Bsymbolic $(if $(SANITIZE),,-z defs) $^ $(COMMON_LIBS) -o $@

test-programs: $(STANDIN_LIBRARY)

# The stand-in's own tests call it directly.
$(filter $(BUILD)/tests/unit/standin/%,$(UNIT_PROGRAMS)): $(STANDIN_RUNTIME) \
    $(call standin_objects_of,$(wildcard tests/unit/standin/*.cu))
$(BUILD)/obj/tests/unit/standin/%.o: RUMOR_CPPFLAGS += $(STANDIN_CPPFLAGS)

# GPU_SOURCES, of gpu.mk, are the contract suites.
CONTRACT_PROGRAMS = $(GPU_SOURCES:%.c=$(BUILD)/%)
# Those that `make test` runs a second time. The link's take to the stand-in by themselves.
KERNEL_SUITES = $(filter-out $(BUILD)/tests/unit/link/%,$(CONTRACT_PROGRAMS))

.PHONY: test-cuda-host
test-cuda-host:
	$(call install_deps,test)
	@$(MAKE) $(PARALLEL) all $(STANDIN_LIBRARY) $(CONTRACT_PROGRAMS)
	@RUMOR_BUILD=$(BUILD) tests/run $(CONTRACT_PROGRAMS:=@standin)
	@RUMOR_BUILD=$(BUILD) tests/standin/demo
