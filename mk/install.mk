# `make install`: the programs, the libraries, the headers and rumor.pc.
#   PREFIX=folder    where they will be used
#   DESTDIR=folder   put in front of that, for packaging
# The programs find the CUDA backend in ../lib, so bin/ and lib/ stay side by side.
PREFIX ?= /usr/local
INSTALL ?= install
INSTALL_ROOT = $(DESTDIR)$(PREFIX)
PUBLIC_HEADERS := $(wildcard common/include/rumor/*.h worker/include/rumor/*.h)
NO_TEXT :=
SPACE := $(NO_TEXT) $(NO_TEXT)

.PHONY: install
install: all
	@case '$(PREFIX)/' in /*) ;; *) echo "PREFIX must be an absolute path, not '$(PREFIX)'" >&2; \
	    exit 2;; esac
	@echo '  INSTALL $(INSTALL_ROOT)'
	$(Q)$(INSTALL) -D -t '$(INSTALL_ROOT)/bin' $(BUILD)/bin/rumor $(BUILD)/bin/rumor-worker
	$(Q)$(INSTALL) -D -m 644 -t '$(INSTALL_ROOT)/include' worker/include/rumor.h
	$(Q)$(INSTALL) -D -m 644 -t '$(INSTALL_ROOT)/include/rumor' $(PUBLIC_HEADERS)
	$(Q)$(INSTALL) -D -m 644 -t '$(INSTALL_ROOT)/share/rumor/examples' examples/fashion.json \
	    examples/hybrid.yaml examples/regression.c
	$(Q)$(INSTALL) -D $(BUILD)/lib/librumor.so.0 '$(INSTALL_ROOT)/lib/librumor.so.$(VERSION)'
	$(Q)ln -sf librumor.so.$(VERSION) '$(INSTALL_ROOT)/lib/librumor.so.0'
	$(Q)ln -sf librumor.so.0 '$(INSTALL_ROOT)/lib/librumor.so'
	$(if $(CUDA_LIBRARY),$(Q)$(INSTALL) -t '$(INSTALL_ROOT)/lib' $(CUDA_LIBRARY))
	$(Q)printf '%s\n' 'prefix=$(subst $(SPACE),\ ,$(PREFIX))' 'libdir=$${prefix}/lib' \
	    'includedir=$${prefix}/include' '' 'Name: rumor' 'Description: Decentralized training' \
	    'Version: $(VERSION)' 'Cflags: -I$${includedir}' 'Libs: -L$${libdir} -lrumor' | \
	    $(INSTALL) -D -m 644 /dev/stdin '$(INSTALL_ROOT)/lib/pkgconfig/rumor.pc'
