# Builds everything into $(BUILD). Each file under mk/ adds one group of targets.
VERSION := 0.2.0
BUILD ?= build
CFLAGS ?= -O2 -g

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SUFFIXES:

include mk/compile.mk mk/setup.mk
include $(filter-out mk/compile.mk mk/setup.mk,$(sort $(wildcard mk/*.mk)))

.PHONY: all clean
all: $(BUILD)/bin/rumor $(BUILD)/bin/rumor-worker $(BUILD)/lib/librumor.so

clean:
	rm -rf $(BUILD)
