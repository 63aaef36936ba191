# Sourced by the scripts that build and check distributions. They work in a scratch folder, outside
# the checkout. PYTHON picks the interpreter, and CC the compiler.
set -euo pipefail
shopt -s inherit_errexit
checkout="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
dist="$checkout/dist"
python="$("${PYTHON:-python3}" -c "import sys; print(sys.executable)")"
scratch="$(mktemp -d)"
trap 'wait; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH VIRTUAL_ENV

# Show a command's output only if it fails. It stays in $log.
quietly() {
    log="$(mktemp -p "$scratch")"
    "$@" > "$log" 2>&1 || { cat "$log" >&2; return 1; }
}

toolbox="$checkout/build/distribution-tools"
[ -x "$toolbox/bin/pip" ] || "$python" -m venv "$toolbox"
quietly "$toolbox/bin/pip" install uv auditwheel patchelf

# Builds in different folders, and for different Pythons, then share their compiled kernels.
if command -v ccache > /dev/null; then
    export CC="ccache ${CC:-cc}" CCACHE_NOHASHDIR=1
fi

uv() { "$toolbox/bin/uv" --no-config --no-python-downloads "$@"; }

requirements() { "$python" "$checkout/tools/requirements.py" "$@"; }

# find_python VERSION: on PATH, from pyenv, or else from conda-forge. 3.14t is free-threaded 3.14.
find_python() {
    local candidate prefix="$checkout/build/python$1" package="python=$1"
    [[ $1 == *t ]] && package="python-freethreading=${1%t}"
    local asked="import sys, sysconfig; assert sysconfig.get_config_var('LDVERSION') == '$1'"
    for candidate in "$python" "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/${1%t}".*/bin/python \
        "$prefix/bin/python"; do
        "$candidate" -c "$asked; print(sys.executable)" 2> /dev/null && return
    done
    if command -v micromamba > /dev/null &&
        quietly micromamba create --yes --prefix "$prefix" --channel conda-forge "$package"; then
        echo "$prefix/bin/python"
    else
        echo "Python $1 is not on PATH or in pyenv, and micromamba is missing or failed." >&2
        return 1
    fi
}

# The files that a commit of everything would hold, as an archive that depends only on their content.
source_archive() (
    cd "$checkout"
    git ls-files --cached --others --exclude-standard -z | sort -z |
        tar --create --null --files-from=- --ignore-failed-read --mtime=@0
)

# unpack SDIST FOLDER
unpack() { mkdir "$2" && tar --extract --file="$1" --directory="$2" --strip-components=1; }

# Puts the source distribution in dist/, which it empties first if the sources have changed.
# It builds from a copy, as an old egg-info folder would supply the files that MANIFEST.in forgot.
build_sdist() {
    local key stamp="$checkout/build/dist-sources"
    source_archive > sources.tar
    key="$(sha256sum < sources.tar) ${CC:-} ${CFLAGS:-} ${LDFLAGS:-}"
    if ! [[ -d "$dist" && -f "$stamp" && "$(< "$stamp")" == "$key" ]]; then
        rm -f "$stamp" "$dist"/lstmfast-*
        mkdir sources
        tar --extract --touch --file=sources.tar --directory=sources
        quietly uv build --sdist --python "$python" --no-create-gitignore --out-dir "$dist" sources
        echo "$key" > "$stamp"
    fi
    sdist="$(ls "$dist"/lstmfast-*.tar.gz)"
}

# build_wheel PYTHON FOLDER [OPTION...]: from the source distribution, with libgomp bundled.
# auditwheel gives the oldest manylinux tag that the compiler's C library and libgomp allow.
build_wheel() {
    local work
    work="$(mktemp -d -p "$scratch")"
    unpack "$sdist" "$work/source"
    # Where Debian and Ubuntu keep them. Elsewhere, name them in LIBGOMP_LICENSES.
    cp ${LIBGOMP_LICENSES:-/usr/share/common-licenses/GPL-3 /usr/share/doc/libgomp1/copyright} \
        "$work/source/licenses"
    quietly uv build --wheel --python "$1" --out-dir "$work" "${@:3}" "$work/source"
    PATH="$toolbox/bin:$PATH" quietly auditwheel repair --wheel-dir "$2" "$work"/*.whl
}

# Sets $sdist, and $wheel for $python, building whichever dist/ lacks.
build_distributions() {
    local tag
    tag="$("$python" -c "import sys; print('cp%d%d' % sys.version_info[:2])")"
    build_sdist
    compgen -G "$dist/lstmfast-*-$tag-*.whl" > /dev/null || build_wheel "$python" "$dist"
    wheel="$(ls "$dist"/lstmfast-*-"$tag"-*.whl)"
}

# new_environment PYTHON FOLDER REQUIREMENT...: it holds these and what they need, and nothing else.
new_environment() {
    quietly uv venv --python "$1" "$2"
    quietly uv pip install --python "$2" "${@:3}"
}

# run_tests ENVIRONMENT ARGUMENT...: the source distribution's tests, on the installed package.
run_tests() (
    unpack "$sdist" "$1-tests"
    cd "$1-tests"
    rm -r lstmfast
    ln -s "$scratch/$1"/lib/python3.*/site-packages/lstmfast .
    PATH="$scratch/$1/bin:$PATH" python -m pytest -q --basetemp="$scratch/$1-temp" "${@:2}"
)
