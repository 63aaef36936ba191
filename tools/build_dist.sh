#!/usr/bin/env bash
# Builds the source distribution in dist/, and from it a manylinux wheel.
source "$(dirname "$0")/distributions.sh"

build_distributions
printf '%s\n' "$sdist" "$wheel"
