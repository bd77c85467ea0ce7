# The C sources, their archives and the programs. SANITIZE=address,undefined (or thread) builds
# them instrumented; give it a BUILD of its own.
sources_in = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects_of = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
Q := $(if $(V),,@)
say = @echo '  $(1) $@'; mkdir -p $(@D)

COMMON_PACKAGES := libprotobuf-c jansson libcurl yaml-0.1 zlib libxxhash gnutls
COMMON_LIBS = $(shell pkg-config --libs $(COMMON_PACKAGES)) -lm -ldl -pthread
COORDINATOR_LIBS = $(shell pkg-config --libs libmicrohttpd sqlite3)

RUMOR_CPPFLAGS := -D_GNU_SOURCE -DRUMOR_VERSION='"$(VERSION)"' -I. -Icommon/include \
    -Iworker/include -isystem $(BUILD)/gen
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2 -Werror
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
    -fno-omit-frame-pointer)
# Without traps, loops with comparisons vectorise. Results and NaN checks stay as they are.
# clang would fail on a loop that it leaves scalar.
VECTOR_FLAGS := -fopenmp-simd -fno-trapping-math -Wno-pass-failed
RUMOR_CFLAGS := -std=c11 -fPIC -fvisibility=hidden -pthread $(VECTOR_FLAGS) $(WARNINGS) \
    $(SANITIZE_FLAGS)
COMPILE = $(CC) $(RUMOR_CPPFLAGS) $(CPPFLAGS) $(RUMOR_CFLAGS) $(CFLAGS)
LINK = $(CC) $(SANITIZE_FLAGS) -Wl,--as-needed $(LDFLAGS)

PROTOS := $(sort $(wildcard proto/rumor/v1/*.proto))
PROTO_SOURCES := $(patsubst proto/%.proto,$(BUILD)/gen/%.pb-c.c,$(PROTOS))
PROTO_HEADERS := $(PROTO_SOURCES:.c=.h)

COMMON_SOURCES := $(call sources_in,common proto)
COORDINATOR_SOURCES := $(filter-out coordinator/main.c,$(call sources_in,coordinator db))
RUNTIME_SOURCES := $(filter-out worker/runtime/main.c,\
    $(call sources_in,worker/runtime worker/backend/cpu/model worker/backend/model_kernels.c))
CUDA_FOLDERS := worker/backend/cuda worker/transport/nccl
WORKER_SOURCES := $(filter-out worker/runtime/% $(RUNTIME_SOURCES) $(CUDA_FOLDERS:=/%) \
    worker/python/%,$(call sources_in,worker))

LIBCOMMON := $(BUILD)/obj/libcommon.a
LIBCOORDINATOR := $(BUILD)/obj/libcoordinator.a
LIBWORKER := $(BUILD)/obj/libworker.a
LIBRUNTIME := $(BUILD)/obj/libruntime.a

$(PROTO_SOURCES) $(PROTO_HEADERS) &: $(PROTOS)
	@echo '  PROTOC $(BUILD)/gen'; mkdir -p $(BUILD)/gen
	$(Q)protoc-c -Iproto --c_out=$(BUILD)/gen $(PROTOS)

$(BUILD)/obj/%.o: %.c | $(PROTO_HEADERS)
	$(call say,CC)
	$(Q)$(COMPILE) -MD -MP -c $< -o $@

$(BUILD)/gen/%.o: $(BUILD)/gen/%.c
	$(call say,CC)
	$(Q)$(COMPILE) -c $< -o $@

# A file under mk/ adds a generated object to an archive by naming it as a prerequisite.
$(LIBCOMMON): $(call objects_of,$(COMMON_SOURCES)) $(PROTO_SOURCES:.c=.o)
$(LIBCOORDINATOR): $(call objects_of,$(COORDINATOR_SOURCES))
$(LIBWORKER): $(call objects_of,$(WORKER_SOURCES))
$(LIBRUNTIME): $(call objects_of,$(RUNTIME_SOURCES))

$(BUILD)/obj/%.a:
	$(call say,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/bin/rumor: $(BUILD)/obj/coordinator/main.o $(LIBCOORDINATOR) $(LIBCOMMON)
	$(call say,LINK)
	$(Q)$(LINK) $^ $(COORDINATOR_LIBS) $(COMMON_LIBS) -o $@

$(BUILD)/bin/rumor-worker: $(BUILD)/obj/worker/runtime/main.o $(LIBRUNTIME) $(LIBWORKER) $(LIBCOMMON)
	$(call say,LINK)
	$(Q)$(LINK) $^ $(COMMON_LIBS) -Wl,-rpath,'$$ORIGIN/../lib' -o $@

$(BUILD)/lib/librumor.so.0: $(LIBWORKER) $(LIBCOMMON)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F) -Wl,-rpath,'$$ORIGIN' -Wl,--whole-archive $^ \
	    -Wl,--no-whole-archive $(COMMON_LIBS) -o $@

$(BUILD)/lib/librumor.so: $(BUILD)/lib/librumor.so.0
	$(Q)ln -sf $(<F) $@

# One program for each tests/unit/AREA/test_NAME.c; the area's other C files are linked into it.
UNIT_SOURCES := $(sort $(wildcard tests/unit/*/test_*.c))
UNIT_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(UNIT_SOURCES))
unit_helpers = $(call objects_of,$(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/$(1)/*.c)))
ALL_ARCHIVES := $(LIBCOORDINATOR) $(LIBRUNTIME) $(LIBWORKER) $(LIBCOMMON)
ALL_LIBS = $(COORDINATOR_LIBS) $(COMMON_LIBS)

# One program for each of these files. An example sees the public library alone.
programs_of = $(patsubst %.c,$(BUILD)/%,$(sort $(wildcard $(1)/*.c)))
SYSTEM_PROGRAMS := $(call programs_of,tests/system)
BENCH_PROGRAMS := $(call programs_of,tests/bench)
EXAMPLE_PROGRAMS := $(call programs_of,examples)

$(SYSTEM_PROGRAMS) $(BENCH_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(ALL_ARCHIVES)
	$(call say,LINK)
	$(Q)$(LINK) $(filter %.o,$^) $(ALL_ARCHIVES) $(ALL_LIBS) -Wl,-rpath,'$$ORIGIN/../../lib' -o $@

$(EXAMPLE_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(BUILD)/lib/librumor.so
	$(call say,LINK)
	$(Q)$(LINK) $< -L$(BUILD)/lib -lrumor -lm -Wl,-rpath,'$$ORIGIN/../lib' -o $@

.SECONDEXPANSION:
$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.o $$(call unit_helpers,$$(*D)) $(ALL_ARCHIVES)
	$(call say,LINK)
	$(Q)$(LINK) $(filter %.o,$^) $(ALL_ARCHIVES) -lcmocka $(ALL_LIBS) $(UNIT_LIBS) \
	    -Wl,-rpath,'$$ORIGIN/../../../lib' -o $@

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
