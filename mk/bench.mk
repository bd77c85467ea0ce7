# Runs each tests/bench/bench_NAME.py, one at a time.
#   BENCH='a b'  only these
#   QUICK=1      at small sizes
#   RECORD=1     also write the tables and plots into docs/performance.md and the README
#   RESUME=1     leave out those that this release has recorded
BENCH ?= $(patsubst tests/bench/bench_%.py,%,$(sort $(wildcard tests/bench/bench_*.py)))
RECORDS = $(VENV)/bin/python tests/bench/records.py $(VERSION)

.PHONY: bench
bench: $(BENCH:%=tests/bench/bench_%.py)
	$(call install_deps,bench)
	@$(MAKE) $(PARALLEL) python-packages all $(BENCH_PROGRAMS)
	-@$(MAKE) --no-print-directory $(VENV)/requirements-bench.installed
	@export RUMOR_BUILD=$(BUILD) RUMOR_HOME=$(abspath $(BUILD)) \
	    PYTHONPATH=tests:examples:worker/python; \
	failed=; for name in $(BENCH); do \
	    $(if $(filter 1,$(RESUME)),$(RECORDS) has $$name && continue;) \
	    $(VENV)/bin/python tests/bench/bench_$$name.py $(if $(filter 1,$(QUICK)),--quick) \
	        $(if $(filter 1,$(RECORD)),--record && $(RECORDS) close $$name) \
	        || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Benchmarks that failed:$$failed"; exit 1; }
