# The CUDA backend, librumor-cuda.so, from everything in worker/backend/cuda/. It is built when
# nvcc and NCCL are found.
#   CUDA=0              leave it out; CUDA=1 makes its absence an error
#   NVCC, NCCL_HOME     where they are, if not in the usual places
#   CUDA_ARCHS="80 90"  machine code for these, and PTX for whatever else the driver meets
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
CUDA_ROOT := $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v '$(NVCC)')))
CUDA_PREFIXES := $(NCCL_HOME) $(CUDA_ROOT) $(wildcard $(CUDA_ROOT)/targets/*)
NCCL_HEADER := $(firstword $(wildcard \
    $(addsuffix /include/nccl.h,$(CUDA_PREFIXES) /usr/local /usr)))

ifeq ($(CUDA),0)
CUDA_ABSENCE := CUDA=0
else ifneq ($(SANITIZE),)
CUDA_ABSENCE := this is a sanitizer build
else ifeq ($(CUDA_ROOT),)
CUDA_ABSENCE := nvcc was not found
else ifeq ($(NCCL_HEADER),)
CUDA_ABSENCE := nccl.h was not found; install libnccl-dev or set NCCL_HOME
else ifneq ($(shell awk '$$2 == "NCCL_VERSION_CODE" { print ($$3 >= 22600) }' $(NCCL_HEADER)),1)
CUDA_ABSENCE := $(NCCL_HEADER) is older than NCCL 2.26
endif

.PHONY: cuda
all: cuda

ifdef CUDA_ABSENCE

cuda:
	@echo '$(if $(filter 1,$(CUDA)),Cannot build,Building without) the CUDA backend: $(CUDA_ABSENCE).'
	@test '$(CUDA)' != 1

else

CUDA_LIBRARY := $(BUILD)/lib/librumor-cuda.so
CUDA_SOURCES := $(sort $(shell find worker/backend/cuda -name '*.c' -o -name '*.cu'))
CUDA_OBJECTS := $(patsubst %.cu,$(BUILD)/obj/%.cu.o,$(call objects_of,$(CUDA_SOURCES)))
# Naming /usr/include again would reorder the compiler's own folders.
CUDA_CPPFLAGS := $(addprefix -isystem ,$(filter-out /usr/include,\
    $(wildcard $(addsuffix /include,$(CUDA_PREFIXES)))))
CUDA_LIB_DIRS := $(filter-out /usr/lib /usr/lib64,\
    $(wildcard $(foreach prefix,$(CUDA_PREFIXES),$(prefix)/lib64 $(prefix)/lib)))

# Code for x.0 runs on all of generation x. PTX is for the oldest, so that it serves every other.
CUDA_ARCHS ?= $(filter 75 80 90 100 120,$(subst compute_,,$(shell $(NVCC) --list-gpu-arch)))
CUDA_GENCODE = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(firstword $(CUDA_ARCHS)),code=compute_$(firstword $(CUDA_ARCHS))
NVCCFLAGS ?= -O3 -lineinfo

cuda: $(CUDA_LIBRARY)

$(BUILD)/obj/worker/backend/cuda/%.o: RUMOR_CPPFLAGS += $(CUDA_CPPFLAGS)

$(BUILD)/obj/%.cu.o: %.cu | $(PROTO_HEADERS)
	$(call say,NVCC)
	$(Q)$(NVCC) -std=c++17 $(RUMOR_CPPFLAGS) $(CUDA_GENCODE) $(NVCCFLAGS) -Werror all-warnings \
	    -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Werror -MD -MP -c $< -o $@

# CUDA's libraries are linked by name, so that a process which has loaded PyTorch's copies goes on
# using those. The run path comes after LD_LIBRARY_PATH, which lets another machine supply its own.
$(CUDA_LIBRARY): $(CUDA_OBJECTS) $(LIBCOMMON)
	$(call say,LINK)
	@echo '  with $(NVCC) and $(NCCL_HEADER), for sm $(CUDA_ARCHS)'
	$(Q)$(LINK) -shared -Wl,-soname,$(@F) -Wl,-z,defs -Wl,--enable-new-dtags $^ \
	    $(foreach dir,$(CUDA_LIB_DIRS),-L$(dir) -Wl,-rpath,$(dir)) \
	    -lcudart -lcublas -l:libnccl.so.2 -lstdc++ $(COMMON_LIBS) -o $@

endif
