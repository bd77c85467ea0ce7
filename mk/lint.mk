# Layout and static checks. FILES='a.c b.c' narrows the C side of format, tidy and lint.
SOURCE_FOLDERS := $(wildcard common coordinator db examples proto tests worker)
FILES ?= $(sort $(shell find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'))
TIDY_SOURCES = $(filter %.c %.cu,$(FILES))
# The analyser gives up on a function after this many states; its default is five times as many.
TIDY_FLAGS = $(RUMOR_CPPFLAGS) $(CPPFLAGS) $(TIDY_LANGUAGE) \
    -Xclang -analyzer-config -Xclang max-nodes=40000
TIDY_LANGUAGE := -std=c11
TYPED_PYTHON = tests/support $(wildcard worker/python/rumor examples/*.py)
LINT_TOOLS = $(VENV)/requirements-lint.installed

.PHONY: format lint lint-javascript lint-layers lint-layout lint-python tidy
format:
	$(call install_deps,lint)
	@$(MAKE) $(PARALLEL) --silent $(LINT_TOOLS)
	$(Q)clang-format -i $(FILES)
	$(Q)$(VENV)/bin/ruff check --quiet --select I --fix
	$(Q)$(VENV)/bin/ruff format --quiet

lint:
	$(call install_deps,lint)
	@$(MAKE) $(PARALLEL) --keep-going lint-python lint-javascript lint-layers lint-layout tidy
	@echo 'Lint passed'

lint-layers:
	$(Q)mk/check-layers $(filter-out tests/% examples/%,$(FILES))

lint-layout:
	$(Q)clang-format --dry-run -Werror $(FILES)

# The file that is left out is older than this check.
lint-javascript: $(LINT_TOOLS)
	$(Q)DENO_NO_UPDATE_CHECK=1 DENO_DIR=$(BUILD)/deno $(VENV)/bin/deno lint --quiet \
	    --ignore=web/js/pages/new-job.js web/js

lint-python: $(LINT_TOOLS) python-packages
	$(Q)$(VENV)/bin/ruff format --check
	$(Q)$(VENV)/bin/ruff check
	$(Q)$(VENV)/bin/mypy --cache-dir $(BUILD)/mypy $(TYPED_PYTHON)

tidy: $(patsubst %,$(BUILD)/tidy/%.ok,$(TIDY_SOURCES:.c=))

# CUDA code is read with the stand-in's headers, so that it is checked with no toolkit too.
$(foreach folder,$(CUDA_FOLDERS) tests/standin tests/unit/standin,$(BUILD)/tidy/$(folder)/%.ok): \
    RUMOR_CPPFLAGS += $(STANDIN_CPPFLAGS)
$(BUILD)/tidy/%.cu.ok: TIDY_LANGUAGE := $(KERNEL_LANGUAGE)

# The dependencies arrive by renaming, so that another make never reads half of them.
define run_tidy
@echo '  TIDY $<'; mkdir -p $(@D)
$(Q)clang-tidy --quiet $< -- $(TIDY_FLAGS) >$@.log 2>&1 || { cat $@.log; exit 1; }
$(Q)$(CC) $(RUMOR_CPPFLAGS) $(CPPFLAGS) $(TIDY_LANGUAGE) -M -MP -MT $@ $< -MF $@.new
$(Q)mv $@.new $(@:.ok=.d) && touch $@
endef

$(BUILD)/tidy/%.ok: %.c .clang-tidy | $(PROTO_HEADERS)
	$(run_tidy)

$(BUILD)/tidy/%.cu.ok: %.cu .clang-tidy | $(PROTO_HEADERS)
	$(run_tidy)

-include $(shell find $(BUILD)/tidy -name '*.d' 2>/dev/null)
