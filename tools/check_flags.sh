#!/usr/bin/env bash
# Builds with CFLAGS that the kernels must withstand, and runs the tests that those could break:
# AVX2 without FMA, fast maths, and an assembler without AVX-VNNI, as in binutils before 2.36.
source "$(dirname "$0")/variant.sh"
enter_variant flags
CFLAGS="-mavx2 -Ofast -ffast-math -Wa,-march=+noavx_vnni" build
"$python" -m pytest -q tests/test_{float_mode,losses,quantization,sigmoid}.py "$@"
