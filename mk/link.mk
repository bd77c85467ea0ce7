# The link's tests need the stand-in.
$(filter $(BUILD)/tests/unit/link/%,$(UNIT_PROGRAMS)): | $(STANDIN_LIBRARY)
