# The scripted loop and rumor-worker again, on the faulty disk of tests/system/storage/.
STORAGE_TESTS := $(BUILD)/tests/system/storage
STORAGE_WRAPS := open write fallocate fsync rename link mkdir statvfs rumor_worker_join

$(STORAGE_TESTS)/loop: $(BUILD)/obj/tests/system/scripted_loop.o
$(STORAGE_TESTS)/worker: $(BUILD)/obj/worker/runtime/main.o
$(STORAGE_TESTS)/loop $(STORAGE_TESTS)/worker: \
    $(call objects_of,$(wildcard tests/system/storage/*.c)) $(ALL_ARCHIVES)
	$(call say,LINK)
	$(Q)$(LINK) $(STORAGE_WRAPS:%=-Wl,--wrap=%) $(filter %.o,$^) $(ALL_ARCHIVES) $(ALL_LIBS) \
	    -Wl,-rpath,'$$ORIGIN/../../../lib' -o $@

test-programs: $(STORAGE_TESTS)/loop $(STORAGE_TESTS)/worker
