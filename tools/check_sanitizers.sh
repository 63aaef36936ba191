#!/usr/bin/env bash
# Runs the tests under AddressSanitizer and UBSan. The first finding ends the run.
source "$(dirname "$0")/variant.sh"
enter_variant sanitizers
sanitize="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
# Watching the scope of locals would keep every tile's sums in memory.
flags="-O1 -g1 -fno-sanitize-address-use-after-scope"
CFLAGS="$sanitize" LDFLAGS="$sanitize" LSTMFAST_CFLAGS="$flags" build

# Python is not instrumented, so the runtime is loaded first, and C++'s for the libraries that throw.
# Python leaves memory to the system at exit, and a failed allocation must become a MemoryError.
sanitized=(
    env LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0
    UBSAN_OPTIONS=print_stacktrace=1 "$python"
)

"${sanitized[@]}" -c "import lstmfast; assert lstmfast.get_config()['openmp'], 'no OpenMP'"

# The pool recycles workspaces, which could hide an overrun. Make one, and see that it is caught.
"${sanitized[@]}" - > overrun.log 2>&1 <<'PYTHON' || true
import ctypes
from lstmfast import _memory

capsule, api = ctypes.py_object(_memory.__pyx_capi__["take_block"]), ctypes.pythonapi
api.PyCapsule_GetName.restype = api.PyCapsule_GetPointer.restype = ctypes.c_void_p
address = api.PyCapsule_GetPointer(capsule, ctypes.c_void_p(api.PyCapsule_GetName(capsule)))
take_block = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)(address)
take_block(1200)
block = take_block(1000)
data = ctypes.c_void_p.from_address(id(block) + object.__basicsize__)
ctypes.memset(data, 0, 1000)
ctypes.memset(data, 0, 1001)
PYTHON
grep "WRITE of size 1001" overrun.log > /dev/null || { cat overrun.log; exit 1; }

# Resident memory says nothing here, as the sanitizer holds on to freed blocks. And training to a
# given accuracy, as some of the manual's pages do too, repeats the same calls for minutes.
left_out="memory_is_flat or pin_its_workspace or _learn or defaults_beat or share_of_coverage"
left_out+=" or training_is_kept or training_teaches or the_bank_finds or python_blocks_run"
# Reports go straight to the descriptor, and would be lost if pytest captured that.
"${sanitized[@]}" -m pytest -q --capture=sys --ignore=tests/peers -k "not ($left_out)" \
    ${LSTMFAST_TESTS:-} "$@"
