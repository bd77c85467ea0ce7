# Runs each tests/fuzz/fuzz_NAME.c under libFuzzer, from seeds/NAME/ and NAME.dict beside it.
#   FUZZ='a b'       only these
#   FUZZ_SECONDS=n   for each
#   FUZZ_SEED=n      0 picks a new one
FUZZ ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(sort $(wildcard tests/fuzz/fuzz_*.c)))
FUZZ_SECONDS ?= 300
FUZZ_SEED ?= 0
FUZZ_CC ?= clang
# For a short run, -O0 saves more in compiling than it costs.
FUZZ_OPTIMIZATION ?= -O1
# Unlike gcc, clang does not announce its sanitizer. Warnings are the main build's business.
FUZZ_CFLAGS := $(FUZZ_OPTIMIZATION) -g -D__SANITIZE_ADDRESS__ -w

FOR_FUZZING = $(PARALLEL) --keep-going BUILD=$(BUILD)/fuzz CC='$(FUZZ_CC)' CFLAGS='$(FUZZ_CFLAGS)' \
    SANITIZE=fuzzer-no-link,address,undefined

.PHONY: fuzz fuzz-programs
fuzz:
	$(call install_deps,fuzz)
	@$(MAKE) $(FOR_FUZZING) $(FUZZ:%=run-fuzzer-%)

fuzz-programs:
	@$(MAKE) $(FOR_FUZZING) $(FUZZ:%=$(BUILD)/fuzz/tests/fuzz/fuzz_%)

$(BUILD)/tests/fuzz/%: $(BUILD)/obj/tests/fuzz/%.o $(ALL_ARCHIVES)
	$(call say,LINK)
	$(Q)$(LINK) -fsanitize=fuzzer $(filter %.o,$^) $(ALL_ARCHIVES) $(ALL_LIBS) -o $@

run-fuzzer-%: $(BUILD)/tests/fuzz/fuzz_%
	@mkdir -p $(BUILD)/corpus/$*
	$(Q)$< -max_total_time=$(FUZZ_SECONDS) -seed=$(FUZZ_SEED) -timeout=30 -artifact_prefix=$<- \
	    $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) $(BUILD)/corpus/$* \
	    $(wildcard tests/fuzz/seeds/$*) >$<.log 2>&1 || { tail -n 60 $<.log; exit 1; }
	@echo "  FUZZ $*: $$(grep '^Done' $<.log)"
