# The demo's model on 8 workers through random faults. CHAOS_FLAGS='--seed 2' goes to the script.
.PHONY: chaos
chaos:
	$(call install_deps,bench)
	@$(MAKE) $(PARALLEL) python-packages all
	@RUMOR_BUILD=$(BUILD) PYTHONPATH=tests $(VENV)/bin/python tests/chaos/chaos.py $(CHAOS_FLAGS)
