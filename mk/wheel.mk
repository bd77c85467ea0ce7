# `make wheel`: one manylinux wheel in dist/, with the programs, their libraries and a CUDA backend
# for each of WHEEL_CUDA. Build it on Debian 12 or Ubuntu 22.04: the libraries of a later system need
# a later glibc, and auditwheel then refuses.
WHEEL_CUDA := 12 13
# A backend runs with any runtime of its major version. These are the first that know Blackwell.
TOOLKIT_12 := 12.8
TOOLKIT_13 := 13.0
WHEEL := $(BUILD)/wheel
CARGO := $(WHEEL)/cargo
OPENBLAS = $(shell $(CC) -print-file-name=libopenblas.so.0)

$(WHEEL)/toolkit-%/bin/nvcc:
	@command -v micromamba >/dev/null || { echo 'Install micromamba, which fetches both' \
	    'CUDA toolkits from conda-forge.' >&2; exit 1; }
	@echo '  MICROMAMBA $(WHEEL)/toolkit-$*'
	$(Q)micromamba create --quiet --yes --prefix $(abspath $(WHEEL))/toolkit-$* \
	    --override-channels --channel conda-forge cuda-version=$(TOOLKIT_$*) cuda-nvcc-impl \
	    libcublas-dev nccl

.PHONY: wheel wheel-cargo $(WHEEL_CUDA:%=wheel-backend-%)
$(WHEEL_CUDA:%=wheel-backend-%): wheel-backend-%: $(WHEEL)/toolkit-%/bin/nvcc
	@$(MAKE) --no-print-directory cuda CUDA=1 CFLAGS=-O2 BUILD=$(WHEEL)/cuda-$* \
	    NVCC=$(abspath $<) NCCL_HOME=$(abspath $(WHEEL))/toolkit-$*

# OpenBLAS is loaded at run time, so auditwheel would not see it. The backends lose the toolkits'
# folders from their run paths. The libraries' licences go with them.
wheel-cargo: all $(WHEEL_CUDA:%=wheel-backend-%)
	@echo '  CARGO $(CARGO)'; rm -rf $(CARGO); mkdir -p $(CARGO)/lib $(CARGO)/licenses
	$(Q)cp --dereference $(OPENBLAS) $(CARGO)/lib
	$(Q)for major in $(WHEEL_CUDA); do \
	    $(VENV)/bin/patchelf --remove-rpath --set-soname librumor-cuda-$$major.so \
	        --output $(CARGO)/lib/librumor-cuda-$$major.so \
	        $(WHEEL)/cuda-$$major/lib/librumor-cuda.so || exit; done
	$(Q)for file in $(OPENBLAS) $$(ldd $(BUILD)/bin/* $(OPENBLAS) | awk '/=>/ {print $$3}' | sort -u); \
	    do echo "*/$$(basename $$(realpath $$file))"; done | xargs dpkg-query --search $(CHART_JS) | \
	    cut -d: -f1 | sort -u | xargs -I{} cp /usr/share/doc/{}/copyright $(CARGO)/licenses/{}

# NVIDIA's libraries stay out: they are PyTorch's, or come with the extras cuda12 and cuda13.
wheel:
	$(call install_deps,wheel)
	@$(MAKE) $(PARALLEL) $(VENV)/requirements-wheel.installed
	@$(MAKE) $(PARALLEL) wheel-cargo CUDA=0 CFLAGS=-O2 WHEEL=$(WHEEL) BUILD=$(WHEEL)/programs
	@echo '  WHEEL dist'; rm -rf $(WHEEL)/plain $(WHEEL)/programs/python
	$(Q)CUDA=0 CFLAGS=-O2 RUMOR_BUILD=$(WHEEL)/programs RUMOR_WHEEL_CARGO=$(CARGO) \
	    $(VENV)/bin/python -m pip wheel --quiet --no-deps --wheel-dir $(WHEEL)/plain .
	$(Q)PATH='$(abspath $(VENV))/bin':$$PATH auditwheel repair --wheel-dir dist \
	    --plat manylinux_2_35_$$(uname -m) --only-plat --exclude 'libcudart.so.*' \
	    --exclude 'libcublas.so.*' --exclude libnccl.so.2 $(WHEEL)/plain/*.whl
