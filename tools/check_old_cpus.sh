#!/usr/bin/env bash
# Runs the ordinary x86-64 build on emulated processors without AVX, and without AVX-512.
source "$(dirname "$0")/variant.sh"
install_debian_packages qemu-user
enter_checkout

# OpenBLAS, too, must go by the emulated processor.
unset OPENBLAS_CORETYPE
# qemu warns of each feature of a model that it lacks, unless told not to check.
without_avx=(qemu-x86_64 -cpu Nehalem,check=off "$python")
without_avx512=(qemu-x86_64 -cpu Haswell,check=off "$python")
expect_isas baseline blas "${without_avx[@]}"
expect_isas "baseline avx2" packed "${without_avx512[@]}"
run_kernel_tests 4 "${without_avx[@]}"
# This processor lacks AVX-VNNI too, which the AVX2 table uses where it can.
LSTMFAST_TESTS=tests/test_quantization.py run_kernel_tests 4 "${without_avx512[@]}"
