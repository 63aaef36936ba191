#!/usr/bin/env bash
# Runs the tests on a wheel for each supported Python, with the oldest and the newest versions of
# what pyproject.toml asks for. Arguments go to pytest.
source "$(dirname "$0")/distributions.sh"

# Each wheel meets other versions than those it was built with. "oldest" pins every floor.
#       Python  built with  run with
CELLS=("3.11    newest      oldest"
       "3.12    oldest      newest"
       "3.13    newest      newest"
       "3.14    newest      newest")
# The tests that need PyTorch, JAX or Keras itself skip.
EXTRAS=(test serve mpich dask keras onnx)

# versions oldest|newest GROUP...
versions() {
    if [ "$1" = oldest ]; then requirements "${@:2}" | sed 's/>=/==/'; else requirements "${@:2}"; fi
}

declare -A interpreters
for cell in "${CELLS[@]}"; do
    interpreters[${cell%% *}]="$(find_python "${cell%% *}")"
done
build_sdist
# With the same flags for every Python, ccache compiles the kernels once.
shared_flags="$("$python" -c "import sysconfig; print(sysconfig.get_config_var('CFLAGS'))")"

# The builds take turns, and each wheel's tests run meanwhile.
declare -A tests
for cell in "${CELLS[@]}"; do
    read -r version built run <<< "$cell"
    echo "== Python $version, built with the $built versions, run with the $run"
    if [[ "${interpreters[$version]}" == "$python" && $built == newest ]]; then
        build_distributions
    else
        versions "$built" build > build.txt
        CFLAGS="${CFLAGS:-$shared_flags}" \
            build_wheel "${interpreters[$version]}" "wheel$version" --build-constraints build.txt
        wheel="$(ls "wheel$version"/*.whl)"
    fi
    versions "$run" required "${EXTRAS[@]}" > run.txt
    # The ONNX tests skip without this. On the newest versions, `make test-peers` runs them.
    if [ "$run" = oldest ]; then echo onnxruntime >> run.txt; fi
    new_environment "${interpreters[$version]}" "env$version" "$wheel" --requirements run.txt
    uv pip freeze --quiet --python "env$version" | grep -E '^(numpy|scipy|scikit-learn)=' | xargs
    run_tests "env$version" "$@" > "tests$version.log" 2>&1 &
    tests[$version]=$!
done

failed=()
for version in "${CELLS[@]%% *}"; do
    echo "== Tests on Python $version"
    if wait "${tests[$version]}"; then
        tail -n 1 "tests$version.log"
    else
        cat "tests$version.log"
        failed+=("$version")
    fi
done
if ((${#failed[@]})); then
    echo "The tests failed on Python ${failed[*]}." >&2
    exit 1
fi
echo "The tests passed on Python ${CELLS[*]%% *}."
