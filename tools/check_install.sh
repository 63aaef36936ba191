#!/usr/bin/env bash
# Installs the source distribution in an empty environment, with a compiler that has no OpenMP,
# and uses it from another folder.
set -euo pipefail
source="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Optimising would take most of the time, and proves nothing here.
cat > serial-cc <<'END'
#!/bin/sh
case " $* " in *" -fopenmp "*) echo "unsupported option -fopenmp" >&2; exit 1 ;; esac
exec cc "$@" -O0
END
chmod +x serial-cc

"${PYTHON:-python3}" -m venv env
install=(env/bin/python -m pip install --no-compile --no-cache-dir)
"${install[@]}" --quiet build
# From a copy, as an old egg-info folder would supply the files that MANIFEST.in forgot.
mkdir copy
cp -R "$source"/{LICENSE,MANIFEST.in,README.md,include,lstmfast,pyproject.toml,pyx,setup.py} copy
env/bin/python -m build --sdist --outdir . copy > log 2>&1 || { cat log; exit 1; }
CC="$scratch/serial-cc" LSTMFAST_WERROR=1 "${install[@]}" --verbose lstmfast-*.tar.gz > log 2>&1 ||
    { cat log; exit 1; }
grep "the build is serial" log

env/bin/python -I - "$source/tests" <<'END'
import sys
from pathlib import Path

sys.path.append(sys.argv[1])
from cases import cell
from support import BACKENDS, assert_close, engine, problem

import lstmfast as lf

package = Path(lf.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists() and (package / "_engine.pyi").exists()
case = problem(cell("lstm-everything", 5, 19, bidirectional=True), ragged=True)
for backend in BACKENDS:
    with engine(threads=4, split="units"):
        assert (lf.get_config()["openmp"], lf.get_num_threads()) == (False, 1)
        lf.save(case.layer(backend=backend), "model.safetensors")
        assert_close(case.train(lf.load("model.safetensors")), case.expected())
lf.show_config()
END
