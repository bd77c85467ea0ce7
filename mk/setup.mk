# What the top-level targets share. Each installs its packages first and then starts a second,
# parallel make, which finds them.
#   INSTALL_DEPS=0   install no system packages
#   VENV=folder      the Python environment to use, or to create
#   JOBS=n           how many things run at once, unless make has a -j of its own
JOBS ?= $(shell nproc)
VENV ?= $(BUILD)/venv
PYTHON ?= python3
export JOBS VENV
# Packages are installed uncompiled, so that only what is imported gets compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

install_deps = $(if $(filter 0,$(INSTALL_DEPS)),,@deploy/install-deps $(1))
PARALLEL = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

$(VENV)/pyvenv.cfg:
	@echo '  VENV $(VENV)'
	$(Q)$(PYTHON) -m venv $(VENV)

# The lock keeps two installations out of each other's way.
$(VENV)/%.installed: tests/%.txt | $(VENV)/pyvenv.cfg
	@echo '  PIP $<'
	$(Q)flock $(VENV) $(VENV)/bin/python -m pip install --quiet --no-compile \
	    --disable-pip-version-check -r $<
	@touch $@

.PHONY: python-packages
python-packages: $(VENV)/requirements.installed
