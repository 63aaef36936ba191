#!/usr/bin/env bash
# Runs the tests of concurrent use on a wheel for free-threaded Python, with the GIL off. Arguments
# go to pytest.
source "$(dirname "$0")/distributions.sh"

interpreter="$(find_python 3.14t)"
build_sdist
build_wheel "$interpreter" wheel
# Only a release candidate of safetensors has a wheel for it, and a build would need Rust.
new_environment "$interpreter" env wheel/*.whl "safetensors>=0.9.0rc1" pytest onnx

# First without the variable, which would hide a module that turns the GIL back on.
run_tests env tests/test_concurrency.py -k leaves_the_gil_off
rm -r env-tests
PYTHON_GIL=0 run_tests env tests/test_{calls,concurrency,graph_streams,reloading,servers,streams}.py "$@"
