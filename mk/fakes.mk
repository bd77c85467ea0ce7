# The unit tests of these areas run on the fibres and the in-memory link of tests/unit/fakes/.
FAKED_AREAS := fakes methods sim

wraps_in = $(shell sed -n 's/^WRAPS(\(.*\));$$/-Wl,--wrap=\1/p' tests/unit/$(1)/*.c)
FAKED_PROGRAMS := $(foreach area,$(FAKED_AREAS),$(filter $(BUILD)/tests/unit/$(area)/%,$(UNIT_PROGRAMS)))

$(FAKED_PROGRAMS): $(call unit_helpers,fakes)
$(FAKED_PROGRAMS): UNIT_LIBS += $(call wraps_in,fakes)

# The simulated cluster also needs the coordinator's desk, and has a disk of its own.
SIM_PROGRAMS := $(filter $(BUILD)/tests/unit/sim/%,$(UNIT_PROGRAMS))
$(SIM_PROGRAMS): $(call objects_of,tests/unit/jobs/desk.c)
$(SIM_PROGRAMS): UNIT_LIBS += $(call wraps_in,sim)
