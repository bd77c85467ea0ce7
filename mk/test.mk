# The tests. ONLY=unit or ONLY=system runs one kind, and PYTEST_FLAGS='-k name' picks system tests.
ONLY ?= unit system
ifneq ($(filter-out unit system,$(ONLY)),)
$(error ONLY is unit or system, not '$(ONLY)')
endif
with_unit = $(if $(filter unit,$(ONLY)),$(1))
with_system = $(if $(filter system,$(ONLY)),$(1))

# One more than the cores, since many tests wait for a timeout. More would starve their workers.
PYTEST = $(VENV)/bin/python -m pytest -q --numprocesses $$(($(JOBS) + 1)) --maxprocesses 4 \
    --dist worksteal
UNDER_ASAN = --no-print-directory BUILD=$(BUILD)/asan SANITIZE=address,undefined CFLAGS='-O1 -g'

.PHONY: test test-asan test-tsan test-programs asan-programs
test:
	$(call install_deps,test)
	@$(MAKE) $(PARALLEL) $(call with_system,python-packages) test-programs
	@RUMOR_BUILD=$(BUILD) tests/run $(call with_unit,$(KERNEL_SUITES:=@standin) $(UNIT_PROGRAMS)) \
	    $(call with_system,-- $(PYTEST) $(PYTEST_FLAGS))

test-programs: all $(call with_unit,$(UNIT_PROGRAMS)) \
    $(call with_system,$(SYSTEM_PROGRAMS) $(EXAMPLE_PROGRAMS) $(BENCH_PROGRAMS))

test-asan:
	@UBSAN_OPTIONS=print_stacktrace=1 $(MAKE) $(UNDER_ASAN) test

asan-programs:
	@$(MAKE) $(UNDER_ASAN) test-programs

test-tsan:
	@$(MAKE) --no-print-directory test BUILD=$(BUILD)/tsan SANITIZE=thread CFLAGS='-O1 -g'
