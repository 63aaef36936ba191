#!/usr/bin/env bash
# Runs the tests of teams, callers and interrupts under ThreadSanitizer. The first race ends the run.
# libgomp is not instrumented, which does not matter: pyx/team.c hands jobs over through atomics.
source "$(dirname "$0")/variant.sh"
enter_variant threads
# One table of plain C is quick to build, and the sanitizer sees each of its loads and stores.
LSTMFAST_PORTABLE=1 CFLAGS=-fsanitize=thread LDFLAGS=-fsanitize=thread LSTMFAST_CFLAGS="-O1 -g1" build

# Python is not instrumented, so the runtime is loaded first. It needs addresses that are not random.
sanitized=(
    setarch --addr-no-randomize env LD_PRELOAD="$(gcc -print-file-name=libtsan.so)"
    TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:allocator_may_return_null=1
    OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive "$python"
)

# Make a race, with two threads that write the same outputs, and see that it is caught.
"${sanitized[@]}" - > race.log 2>&1 <<'PYTHON' || true
import numpy as np
import lstmfast as lf
from lstmfast import _runtime
from lstmfast.graph.batches import Batch

x, model = np.ones((2, 50, 16)), lf.GRU(16, 16, dtype="float64", backend="packed")
graph = model._graph_for({"x": x}, batch := Batch(2, 50))
values = model._values(graph, model._snapshot(), {"x": x}, None, False)
values[graph.y] = np.lib.stride_tricks.as_strided(x[0].copy(), x.shape, (0, *x.strides[1:]))
lf.set_num_threads(2)
_runtime.force_split("rows")
graph.infer(values, batch)
PYTHON
grep "ThreadSanitizer: data race" race.log > /dev/null || { cat race.log; exit 1; }

# The sanitizer cannot start threads in a forked child.
chosen="(team or thread or split or disband or ctrl_c or caller) and not (fork or child or memory_is_flat)"
files=(tests/test_{contract,ctc,folding,losses,optimizers,planner,quantization,seq2seq,servers}.py)
files+=(tests/test_{custom_cells,many_streams,mixed_precision}.py)
# Reports go straight to the descriptor, and would be lost if pytest captured that.
"${sanitized[@]}" -m pytest -q --capture=sys -p tools.sample_cases --cases 6 -k "$chosen" \
    ${LSTMFAST_TESTS:-"${files[@]}"} "$@"
