#!/usr/bin/env bash
# Builds with Clang and LLVM's OpenMP, as on macOS, and runs the kernel tests.
source "$(dirname "$0")/variant.sh"
install_debian_packages clang libomp-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross
enter_variant clang

# The NEON branches are only compiled: for Apple's processors, and for one without dot products.
for cpu in apple-m1 generic; do
    clang --target=aarch64-linux-gnu -mcpu=$cpu -O2 -Wall -Wextra -Werror -Iinclude \
        -DLF_ISA=neon -DLF_BITS=32 -c pyx/kernel_table.c -o build/neon.o
done

CC=clang LDSHARED="clang -shared" build
run_kernel_tests 100 "$python"
