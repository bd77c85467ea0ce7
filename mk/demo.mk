# Fashion-MNIST on four workers. KILL=1 kills one of them halfway.
.PHONY: demo
demo:
	$(call install_deps,demo)
	@$(MAKE) $(PARALLEL) all
	$(BUILD)/bin/rumor run examples/fashion.json $(if $(filter 1,$(KILL)),--kill-one)
