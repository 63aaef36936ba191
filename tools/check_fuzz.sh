#!/usr/bin/env bash
# Fuzzes the loader and the importers for a bounded time.
source "$(dirname "$0")/variant.sh"
enter_checkout peers
"$python" -m tools.fuzz --seconds 60 "$@"
