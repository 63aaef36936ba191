#!/usr/bin/env bash
# Runs the tests on arrays of more than 2³¹ elements, which take up to 9 GB.
source "$(dirname "$0")/variant.sh"
enter_checkout
"$python" -m pytest -q -m huge "$@"
