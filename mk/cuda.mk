# The CUDA backend, librumor-cuda.so, from everything in CUDA_FOLDERS. It is built when
# nvcc and NCCL are found.
#   CUDA=0              leave it out; CUDA=1 makes its absence an error
#   NVCC, NCCL_HOME     where they are, if not in the usual places
#   PYTHON              the Python whose `nvidia` packages supply what the system lacks
#   CUDA_ARCHS="80 90"  machine code for these, and PTX for whatever else the driver meets

# Python is asked once, and only if something is missing. While pip builds a package, it takes the
# environment's own folders off sys.path.
PIP_NVIDIA = $(eval PIP_NVIDIA := $(wildcard $(addsuffix /nvidia,$(shell $(PYTHON) -c \
    'import site, sys; print(*sys.path[1:], *site.getsitepackages(), site.getusersitepackages())' \
    2>/dev/null))))$(PIP_NVIDIA)

# The first of the prefixes that has the header.
prefix_with = $(patsubst %/include/$(1),%,$(firstword $(wildcard $(addsuffix /include/$(1),$(2)))))
# CUDA 12 has a folder for each library, and CUDA 13 one for nearly all.
pip_prefixes_with = $(patsubst %/lib/$(1),%,$(wildcard $(addsuffix /*/lib/$(1),$(PIP_NVIDIA))))
cuda_prefix = $(or $(call prefix_with,$(1),$(SYSTEM_PREFIXES)),\
    $(call prefix_with,$(1),$(call pip_prefixes_with,lib$(2).so.$(CUDA_MAJOR))))
with_new_nccl = $(firstword $(foreach prefix,$(1),$(if $(shell awk \
    '$$2 == "NCCL_VERSION_CODE" && $$3 >= 22600' $(prefix)/include/nccl.h 2>/dev/null),$(prefix))))

ifeq ($(CUDA),0)
CUDA_ABSENCE := CUDA=0
else ifneq ($(SANITIZE),)
CUDA_ABSENCE := this is a sanitizer build
else
NVCC ?= $(firstword $(or $(shell command -v nvcc),\
    $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc),\
    $(wildcard $(addsuffix /*/bin/nvcc,$(PIP_NVIDIA)))))
NVCC := $(NVCC)
CUDA_ROOT := $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v '$(NVCC)')))
ifeq ($(CUDA_ROOT),)
CUDA_ABSENCE := nvcc was not found; install the CUDA toolkit, or with pip \
    "cuda-toolkit[nvcc,cccl]"
else
CUDA_MAJOR := $(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
SYSTEM_PREFIXES := $(CUDA_ROOT) $(wildcard $(CUDA_ROOT)/targets/*) /usr/local /usr
CUDART_PREFIX := $(call cuda_prefix,cuda_runtime_api.h,cudart)
CUBLAS_PREFIX := $(call cuda_prefix,cublas_v2.h,cublas)
NCCL_PREFIX := $(or $(call with_new_nccl,$(NCCL_HOME) $(SYSTEM_PREFIXES)),\
    $(call with_new_nccl,$(call pip_prefixes_with,libnccl.so.2)))
ifeq ($(and $(CUDART_PREFIX),$(CUBLAS_PREFIX)),)
CUDA_ABSENCE := the runtime or cuBLAS of CUDA $(CUDA_MAJOR) was not found; install them, with pip \
    as "cuda-toolkit[cudart,cublas]==$(CUDA_MAJOR).*"
else ifeq ($(NCCL_PREFIX),)
CUDA_ABSENCE := NCCL 2.26 or later was not found; install libnccl-dev, or with pip \
    nvidia-nccl-cu$(CUDA_MAJOR), or set NCCL_HOME
endif
endif
endif

.PHONY: cuda
all: cuda

ifdef CUDA_ABSENCE

cuda:
	@echo '$(if $(filter 1,$(CUDA)),Cannot build,Building without) the CUDA backend: $(CUDA_ABSENCE).'
	@test '$(CUDA)' != 1

else

CUDA_LIBRARY := $(BUILD)/lib/librumor-cuda.so
CUDA_SOURCES := $(sort $(shell find $(CUDA_FOLDERS) -name '*.c' -o -name '*.cu'))
CUDA_OBJECTS := $(patsubst %.cu,$(BUILD)/obj/%.cu.o,$(call objects_of,$(CUDA_SOURCES)))
# Naming the compiler's own folders again would reorder them.
CUDA_PREFIXES := $(filter-out /usr,$(NCCL_PREFIX) $(CUDART_PREFIX) $(CUBLAS_PREFIX) $(CUDA_ROOT))
CUDA_CPPFLAGS := $(addprefix -isystem ,$(wildcard $(addsuffix /include,$(CUDA_PREFIXES))))
CUDA_LIB_DIRS := $(wildcard $(foreach prefix,$(CUDA_PREFIXES),$(prefix)/lib64 $(prefix)/lib))
# pip's packages have no library without a version in its name.
cuda_library = $(if $(wildcard $(addsuffix /lib$(1).so.$(CUDA_MAJOR),$(CUDA_LIB_DIRS))),\
    -l:lib$(1).so.$(CUDA_MAJOR),-l$(1))

# Code for x.0 runs on all of generation x. PTX is for the oldest, so that it serves every other.
CUDA_ARCHS ?= $(filter 75 80 90 100 120,$(subst compute_,,$(shell $(NVCC) --list-gpu-arch)))
CUDA_GENCODE = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(firstword $(CUDA_ARCHS)),code=compute_$(firstword $(CUDA_ARCHS))
NVCCFLAGS ?= -O3 -lineinfo

cuda: $(CUDA_LIBRARY)

$(foreach folder,$(CUDA_FOLDERS),$(BUILD)/obj/$(folder)/%.o): RUMOR_CPPFLAGS += $(CUDA_CPPFLAGS)

$(BUILD)/obj/%.cu.o: %.cu | $(PROTO_HEADERS)
	$(call say,NVCC)
	$(Q)$(NVCC) -std=c++17 $(RUMOR_CPPFLAGS) $(CUDA_GENCODE) $(NVCCFLAGS) -Werror all-warnings \
	    -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Werror -MD -MP -c $< -o $@

# CUDA's libraries are linked by name, so that a process which has loaded PyTorch's copies goes on
# using those. The run path comes after LD_LIBRARY_PATH, which lets another machine supply its own.
$(CUDA_LIBRARY): $(CUDA_OBJECTS) $(LIBCOMMON)
	$(call say,LINK)
	@echo '  with $(NVCC) and the NCCL of $(NCCL_PREFIX), for sm $(CUDA_ARCHS)'
	$(Q)$(LINK) -shared -Wl,-soname,$(@F) -Wl,-z,defs -Wl,--enable-new-dtags $^ \
	    $(foreach dir,$(CUDA_LIB_DIRS),-L$(dir) -Wl,-rpath,$(dir)) \
	    $(call cuda_library,cudart) $(call cuda_library,cublas) -l:libnccl.so.2 -lstdc++ \
	    $(COMMON_LIBS) -o $@

endif
