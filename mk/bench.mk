# Runs each tests/bench/bench_NAME.py, one at a time.
#   BENCH='a b'  only these
#   QUICK=1      at small sizes
#   RECORD=1     also write the tables and plots into docs/performance.md
BENCH ?= $(patsubst tests/bench/bench_%.py,%,$(sort $(wildcard tests/bench/bench_*.py)))

.PHONY: bench
bench: $(BENCH:%=tests/bench/bench_%.py)
	$(call install_deps,bench)
	@$(MAKE) $(PARALLEL) python-packages all $(BENCH_PROGRAMS)
	-@$(MAKE) --no-print-directory $(VENV)/requirements-bench.installed
	@failed=; for script in $^; do \
	    RUMOR_BUILD=$(BUILD) RUMOR_HOME=$(abspath $(BUILD)) \
	        PYTHONPATH=tests:examples:worker/python $(VENV)/bin/python $$script \
	        $(if $(filter 1,$(QUICK)),--quick) $(if $(filter 1,$(RECORD)),--record) \
	        || failed="$$failed $$script"; \
	done; test -z "$$failed" || { echo "Benchmarks that failed:$$failed"; exit 1; }
