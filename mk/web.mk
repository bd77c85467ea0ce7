# Files that are compiled into the coordinator: the dashboard and the database's migrations.
CHART_JS ?= /usr/share/javascript/chart.js/chart.min.js
WEB_FILES := $(sort $(shell find web -type f -not -name '.*'))
MIGRATION_FILES := $(sort $(wildcard db/migrations/*.sql))

# A shell command that prints a file as a C string.
c_string_of = echo '""'; od -An -v -tx1 $(1) | sed 's/ /\\x/g; s/.*/"&"/'

# The folders are prerequisites too, so that removing a file is noticed.
$(BUILD)/gen/assets.c: $(WEB_FILES) $(shell find web -type d) $(CHART_JS) mk/web.mk
	$(call say,EMBED)
	$(Q){ echo '#include "coordinator/http/assets.h"'; \
	  echo 'const rumor_asset rumor_assets[] = {'; \
	  for pair in $(foreach file,$(WEB_FILES),$(file:web%=%):$(file)) /chart.js:$(CHART_JS); do \
	    file=$${pair#*:}; echo "{\"$${pair%%:*}\","; $(call c_string_of,$$file); \
	    echo ", $$(wc -c < $$file)},"; \
	  done; echo '{0}};'; } > $@

$(BUILD)/gen/migrations.c: $(MIGRATION_FILES) db/migrations mk/web.mk
	$(call say,EMBED)
	$(Q){ echo '#include "db/migrate.h"'; echo 'const char *const rumor_migrations[] = {'; \
	  for file in $(MIGRATION_FILES); do $(call c_string_of,$$file); echo ','; done; \
	  echo '0};'; } > $@

$(LIBCOORDINATOR): $(BUILD)/gen/assets.o $(BUILD)/gen/migrations.o
