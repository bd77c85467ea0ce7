# Builds everything into $(BUILD). Each file under mk/ adds one group of targets.
VERSION := 0.4.0
BUILD ?= build
CFLAGS ?= -O2 -g

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SUFFIXES:

include mk/compile.mk mk/setup.mk
include $(filter-out mk/compile.mk mk/setup.mk,$(sort $(wildcard mk/*.mk)))

# Programs of different releases refuse each other, so a new VERSION rebuilds what holds it.
VERSIONED := $(shell grep -rsl --include='*.c' RUMOR_VERSION common coordinator db proto worker tests)
$(call objects_of,$(VERSIONED)) $(call standin_objects_of,$(VERSIONED)): Makefile

.PHONY: all clean
all: $(BUILD)/bin/rumor $(BUILD)/bin/rumor-worker $(BUILD)/lib/librumor.so

clean:
	rm -rf $(BUILD)
