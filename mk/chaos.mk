# The demo's model on 8 workers through random faults. CHAOS_FLAGS='--seed 2' goes to the script.
FULL_DISK_SHIM := $(BUILD)/tests/chaos/libfull-disk.so

$(FULL_DISK_SHIM): $(BUILD)/obj/tests/chaos/full_disk.o
	$(call say,LINK)
	$(Q)$(LINK) -shared $< -ldl -o $@

.PHONY: chaos
chaos:
	$(call install_deps,bench)
	@$(MAKE) $(PARALLEL) python-packages all $(FULL_DISK_SHIM)
	@RUMOR_BUILD=$(BUILD) PYTHONPATH=tests:worker/python $(VENV)/bin/python tests/chaos/chaos.py \
	    $(CHAOS_FLAGS)
