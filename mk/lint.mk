# Layout and static checks. FILES='a.c b.c' narrows `make format` and `make tidy`.
SOURCE_FOLDERS := $(wildcard common coordinator db examples proto tests worker)
FILES ?= $(sort $(shell find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'))
# Whatever includes CUDA's headers is left to the compiler, since a machine may not have them.
TIDY_SOURCES = $(filter-out worker/backend/cuda/%,$(filter %.c,$(FILES)))
# The analyser gives up on a function after this many states; its default takes four times as long.
TIDY_FLAGS = $(RUMOR_CPPFLAGS) $(CPPFLAGS) -std=c11 -Xclang -analyzer-config -Xclang max-nodes=40000

.PHONY: tidy
tidy: $(TIDY_SOURCES:%.c=$(BUILD)/tidy/%.ok)

$(BUILD)/tidy/%.ok: %.c .clang-tidy | $(PROTO_HEADERS)
	@echo '  TIDY $<'; mkdir -p $(@D)
	$(Q)clang-tidy --quiet $< -- $(TIDY_FLAGS) >$@.log 2>&1 || { cat $@.log; exit 1; }
	$(Q)$(CC) $(RUMOR_CPPFLAGS) $(CPPFLAGS) -MM -MP -MT $@ $< -MF $(@:.ok=.d) && touch $@

-include $(shell find $(BUILD)/tidy -name '*.d' 2>/dev/null)
