# Sourced by the scripts that test another build of the package. Each works on its own copy of the
# source in build/full/, so that several can run at once and a second run compiles only what changed.
# Their arguments go to pytest, and LSTMFAST_TESTS="tests/..." replaces their choice of tests.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
variants="$root/build/full"
python="$variants/env/bin/python"
pytest_arguments=("$@")
mkdir -p "$variants"

# The tests that hold each kernel to an independent result. They need only NumPy, SciPy and pytest.
kernel_tests=(
    tests/test_{contract,convolutional,crf,ctc,dropout,folding,losses,optimizers}.py
    tests/test_{float_mode,language,plans,quantization,seq2seq,sequences,sigmoid,streams}.py
    tests/test_{batch_norm,custom_cells,many_streams,mixed_precision,precisions,time_windows}.py
    tests/test_{loop_shortcuts,minimal_filtering,winograd,zoneout}.py
)
# Among them, these repeat a kernel thousands of times, draw, or start a Python that is not emulated.
unsuited="finite_differences or fit_learns or memory_grows or the_plot or another_process or as_found"
unsuited+=" or fit_trains or fit_follows or refused_quickly"

install_debian_packages() (
    flock 9
    [ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1 | sort -u)" = installed ] &&
        return
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    [ "$EUID" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "$@" > /dev/null
) 9> "$variants/apt.lock"

requirements() { "${PYTHON:-python3}" "$root/tools/requirements.py" "$@"; }

# Whether the file $1 lists just the requirements of the groups that follow.
is_current() { [ -f "$1" ] && requirements "${@:2}" | cmp --silent - "$1"; }

make_environment() (
    flock 9
    groups=(required build test serve)
    is_current "$variants/env/installed" "${groups[@]}" && return
    "${PYTHON:-python3}" -m venv "$variants/env"
    "$python" -m pip install --quiet --requirement <(requirements "${groups[@]}")
    requirements "${groups[@]}" > "$variants/env/installed"
) 9> "$variants/env.lock"

# Copies the source to build/full/$1, and goes there.
enter_variant() {
    install_debian_packages build-essential git python3-dev python3-venv rsync
    make_environment
    git -C "$root" ls-files --others --ignored --exclude-standard --directory | sed 's,^,/,' |
        rsync --archive --delete --exclude-from=- --exclude={/.git,/build,'*.so'} \
            "$root/" "$variants/$1"
    cd "$variants/$1"
    # Every variant compiles the same C, which any command of setup.py generates.
    mkdir -p build "$variants/cython"
    ln -sfn ../../cython build/cython
    flock "$variants/cython.lock" "$python" setup.py --version > /dev/null
}

build() {
    LSTMFAST_WERROR=1 "$python" setup.py --quiet build_ext --inplace
}

# Goes to the checkout, with the build and environment that `make test` uses, and any more targets.
enter_checkout() {
    install_debian_packages build-essential python3-dev python3-venv
    cd "$root"
    flock "$variants/make.lock" make build .venv/extra-{test,serve} "$@"
    python="$root/.venv/bin/python"
}

# run_kernel_tests CASES PYTHON...: at most that many cases of each test.
run_kernel_tests() {
    OMP_WAIT_POLICY=passive "${@:2}" -m pytest -q -p tools.sample_cases --cases "$1" \
        -k "not ($unsuited)" ${LSTMFAST_TESTS:-"${kernel_tests[@]}"} "${pytest_arguments[@]}"
}

# expect_isas "neon" packed PYTHON...: the tables on offer, and what backend="auto" stands for.
expect_isas() {
    "${@:3}" - "$1" "$2" <<'PYTHON'
import sys
import lstmfast as lf

lf.show_config()
config, isas = lf.get_config(), sys.argv[1].split()
assert (config["available_isas"], config["isa"]) == (isas, isas[-1]), config
assert config["auto_backend"] == sys.argv[2] and config["openmp"], config
PYTHON
}
