#!/usr/bin/env bash
# Installs the source distribution in an empty environment, with a compiler that has no OpenMP.
source "$(dirname "$0")/distributions.sh"

# Optimising would take most of the time, and proves nothing here.
cat > serial-cc <<'END'
#!/bin/sh
case " $* " in *" -fopenmp "*) echo "unsupported option -fopenmp" >&2; exit 1 ;; esac
exec cc "$@" -O0
END
chmod +x serial-cc

build_sdist
"$python" -m venv serial
CC="$scratch/serial-cc" LSTMFAST_WERROR=1 \
    quietly serial/bin/pip install --no-compile --no-cache-dir --verbose "$sdist"
grep "the build is serial" "$log"
serial/bin/python -I "$checkout/tools/use_installed.py" serial
