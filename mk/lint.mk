# Layout and static checks. FILES='a.c b.c' narrows the C side of format, tidy and lint.
SOURCE_FOLDERS := $(wildcard common coordinator db examples proto tests worker)
FILES ?= $(sort $(shell find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'))
# Without a CUDA toolkit, the backend that includes its headers is left out.
TIDY_SOURCES = $(filter-out $(if $(CUDA_LIBRARY),,worker/backend/cuda/%),$(filter %.c,$(FILES)))
# The analyser gives up on a function after this many states; its default is five times as many.
TIDY_FLAGS = $(RUMOR_CPPFLAGS) $(CPPFLAGS) -std=c11 -Xclang -analyzer-config -Xclang max-nodes=40000
TYPED_PYTHON = tests/support $(wildcard worker/python/rumor examples/*.py)
LINT_TOOLS = $(VENV)/requirements-lint.installed

.PHONY: format lint lint-layout lint-python tidy
format:
	$(call install_deps,lint)
	@$(MAKE) $(PARALLEL) --silent $(LINT_TOOLS)
	$(Q)clang-format -i $(FILES)
	$(Q)$(VENV)/bin/ruff check --quiet --select I --fix
	$(Q)$(VENV)/bin/ruff format --quiet

lint:
	$(call install_deps,lint)
	@$(MAKE) $(PARALLEL) --keep-going lint-python lint-layout tidy
	@echo 'Lint passed'

lint-layout:
	$(Q)clang-format --dry-run -Werror $(FILES)

lint-python: $(LINT_TOOLS) python-packages
	$(Q)$(VENV)/bin/ruff format --check
	$(Q)$(VENV)/bin/ruff check
	$(Q)$(VENV)/bin/mypy --cache-dir $(BUILD)/mypy $(TYPED_PYTHON)

tidy: $(TIDY_SOURCES:%.c=$(BUILD)/tidy/%.ok)

$(BUILD)/tidy/worker/backend/cuda/%.ok: RUMOR_CPPFLAGS += $(CUDA_CPPFLAGS)

$(BUILD)/tidy/%.ok: %.c .clang-tidy | $(PROTO_HEADERS)
	@echo '  TIDY $<'; mkdir -p $(@D)
	$(Q)clang-tidy --quiet $< -- $(TIDY_FLAGS) >$@.log 2>&1 || { cat $@.log; exit 1; }
	$(Q)$(CC) $(RUMOR_CPPFLAGS) $(CPPFLAGS) -M -MP -MT $@ $< -MF $(@:.ok=.d) && touch $@

-include $(shell find $(BUILD)/tidy -name '*.d' 2>/dev/null)
