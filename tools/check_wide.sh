#!/usr/bin/env bash
# Runs the kernel tests with AVX-512's vector width and tiles, built from plain C so that any
# processor can. Where the processor has AVX-512, the ordinary tests run the real instructions.
source "$(dirname "$0")/variant.sh"
enter_variant wide
LSTMFAST_PORTABLE=1 LSTMFAST_CFLAGS=-O1 build
expect_isas portable packed "$python"
run_kernel_tests 100 "$python"
