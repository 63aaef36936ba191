#!/usr/bin/env bash
# Cross-compiles for AArch64, and runs the kernel tests on Debian's arm64 Python under qemu-user.
source "$(dirname "$0")/variant.sh"
install_debian_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
enter_variant neon
sysroot="$variants/arm64"
version=3.11
site="$sysroot/usr/local/lib/python$version/dist-packages"

# Unpacked with a private apt state, so the machine's own packages and architectures stay as they are.
if ! is_current "$sysroot/installed" required; then
    rm -rf "$sysroot"
    mkdir -p "$sysroot"/apt/{lists,archives}/partial
    apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$sysroot/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$sysroot/apt"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends \
        "python$version" "libpython$version-dev" libgomp1 libstdc++6
    for package in "$sysroot"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$sysroot"; done
    "$python" -m pip install --quiet --root-user-action=ignore --target "$site" \
        --python-version "$version" --only-binary=:all: --platform=manylinux{_2_28,2014}_aarch64 \
        --requirement <(requirements required) pytest
    requirements required > "$sysroot/installed"
fi

# The target's headers come before those of the Python that runs the build.
CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" SETUPTOOLS_EXT_SUFFIX=.so \
    CFLAGS="-DNDEBUG -I$sysroot/usr/include/python$version -I$site/numpy/_core/include \
        -idirafter $sysroot/usr/include" build

emulated=(qemu-aarch64 -L "$sysroot" "$sysroot/usr/bin/python$version")
export QEMU_CPU=neoverse-n1
expect_isas neon packed "${emulated[@]}"
run_kernel_tests 8 "${emulated[@]}"
# This processor has no dot products of integers.
QEMU_CPU=cortex-a72 LSTMFAST_TESTS=tests/test_quantization.py run_kernel_tests 4 "${emulated[@]}"
