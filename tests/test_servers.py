"""What a server does to a library: forks, quotas, many threads, long lives and interrupts."""

import ctypes.util
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hosts
import interrupts
import numpy as np
import pytest
from processes import needs_linux, run
from support import TOLERANCE, assert_close, engine, generator, in_threads, needs_openmp
from threadpoolctl import threadpool_info, threadpool_limits

import lstmfast as lf
from lstmfast import threads

# Without BLAS's own pools, any thread but the first is a team's.
ONLY_TEAMS = {"OPENBLAS_NUM_THREADS": "1"}


def make_model(backend, seed=0):
    return lf.Sequential(
        lf.LSTM(24, 96, backend=backend, seed=seed),
        lf.GRU(96, 16, bidirectional=True, backend=backend, seed=seed),
        lf.Dense(32, 5, backend=backend, seed=seed),
    )


@needs_linux
def test_children_and_grandchildren_use_a_model_that_was_warm_before_the_fork(backend):
    run("hosts.fork_a_loaded_model", backend, **ONLY_TEAMS)


@needs_linux
@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GCC's OpenMP runtime")
@pytest.mark.parametrize("before", [["import lstmfast"], []], ids=["preloaded", "imported-after"])
def test_a_child_finishes_after_another_library_used_our_openmp_runtime(before):
    run("hosts.in_order", *before, "libgomp", "fork", **ONLY_TEAMS)


def test_a_child_finishes_though_other_threads_were_inside_calls(backend):
    run("hosts.fork_among_busy_threads", backend)


def test_a_child_does_not_inherit_a_lock_that_blas_held():
    run("hosts.fork_among_tiny_blas_products")


@needs_linux
@needs_openmp
@pytest.mark.parametrize(("variable", "expected"), [(None, "1"), ("3", "3")])
def test_import_takes_its_threads_from_the_affinity_or_the_environment(variable, expected):
    assert run("hosts.print_default_threads", 1, OMP_NUM_THREADS=variable) == expected


BINDINGS = [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}, {"GOMP_CPU_AFFINITY": "all"}]


@needs_linux
@needs_openmp
@pytest.mark.parametrize("binding", BINDINGS, ids=lambda binding: min(binding))
def test_binding_threads_to_cores_leaves_the_default_count(binding):
    cores = " ".join(map(str, os.sched_getaffinity(0)))
    binding = {name: value.replace("all", cores) for name, value in binding.items()}
    found = run("hosts.print_default_threads", OMP_NUM_THREADS=None, **binding)
    assert found == run("hosts.print_default_threads", OMP_NUM_THREADS=None)


@needs_linux
@needs_openmp
def test_the_relay_is_not_bound_to_the_core_of_its_callers():
    found = run("hosts.print_cores_of_the_relay", OMP_PROC_BIND="true", **ONLY_TEAMS)
    assert found == str(sorted(os.sched_getaffinity(0)))


@needs_linux
@needs_openmp
@pytest.mark.skipif(
    "libgomp" not in str(threadpool_info()), reason="LLVM's OpenMP keeps its threads"
)
def test_many_callers_share_one_pool_of_workers():
    run("hosts.call_from_many_threads", **ONLY_TEAMS)


@needs_linux
@needs_openmp
@pytest.mark.parametrize("forks", [False, True], ids=["main", "child"])
def test_a_call_wakes_only_the_threads_that_it_uses(forks):
    run("hosts.wake_teams_of_several_widths", forks, **ONLY_TEAMS)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """The default thread count on 16 cores, given the control groups' files."""
    quotas = threads.cpu_quotas
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cores", lambda: set(range(16)))
    monkeypatch.setattr(threads, "cpu_quotas", lambda: quotas(f"{tmp_path}/self", str(tmp_path)))

    def count(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return threads.default_thread_count()

    return count


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


V1 = "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n3:cpuset:/docker/a\n0::/"
QUOTAS = {
    "no control groups": ({}, 16),
    "v2 unlimited": ({"self": "0::/", "cpu.max": "max 100000"}, 16),
    "v2 container": ({"self": "0::/", "cpu.max": "200000 100000"}, 2),
    "v2 part of a core": ({"self": "0::/", "cpu.max": "25000 100000"}, 1),
    "v2 rounds down": ({"self": "0::/", "cpu.max": "175000 50000"}, 3),
    "v2 above the cores": ({"self": "0::/", "cpu.max": "6400000 100000"}, 16),
    "v2 limited parent": (
        {"self": "0::/pod/a:b", "pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "800000 100000"},
        3,
    ),
    "v1 unlimited": ({"self": V1} | version_1("cpu,cpuacct/docker/a", -1), 16),
    "v1 seen from the host": ({"self": V1} | version_1("cpu,cpuacct/docker/a", 400000), 4),
    "v1 listed in another order": (
        {"self": "3:cpuacct,cpu:/app"} | version_1("cpu,cpuacct/app", 200000),
        2,
    ),
    "v1 mounted under one name": ({"self": V1} | version_1("cpu/docker/a", 300000), 3),
    "v1 seen from inside": ({"self": V1} | version_1("cpu,cpuacct", 200000), 2),
}


@pytest.mark.parametrize(("files", "expected"), QUOTAS.values(), ids=QUOTAS)
def test_default_threads_follow_the_quota(container, files, expected):
    assert container(files) == expected


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), ("5", 5), (" 4,2", 4), ("", 2), ("0", 2), ("many", 2)]
)
def test_omp_num_threads_wins_if_it_is_a_count(container, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert container(QUOTAS["v2 container"][0]) == expected


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None, 10**9])
def test_a_bad_thread_count_is_refused(count):
    before = lf.get_num_threads()
    with pytest.raises((TypeError, ValueError), match="thread count"):
        lf.set_num_threads(count)
    assert lf.get_num_threads() == before


@needs_linux
@needs_openmp
def test_a_runtime_that_grants_fewer_threads_gives_the_same_results():
    run("hosts.use_lstmfast", "team refused", OMP_THREAD_LIMIT="1")


@pytest.mark.parametrize("split", [None, "units"])
def test_64_threads_on_one_model_match_serial_results(backend, split):
    model = make_model(backend)

    def work(index):
        x = hosts.X[: 1 + index % 16, index % 7 :]
        lengths = generator(index).integers(x.shape[1] + 1, size=len(x))
        if index % 4:
            return model(x, lengths=lengths)
        y, _, backward = model.forward(x, lengths=lengths)
        return backward(y)

    with engine(threads=2, split=split, one_caller=False):
        # First, so that the threads also race to pack the weights.
        found = in_threads(64, lambda index: [work(index) for _ in range(3)])
    with engine(threads=1):
        assert_close(found, [[work(index)] * 3 for index in range(64)], TOLERANCE["float32"])


def test_64_threads_see_all_the_old_weights_or_all_the_new(backend):
    x, versions = hosts.X[:4], [make_model(backend, seed) for seed in (0, 1)]
    model, expected = make_model(backend), [version(x)[0] for version in versions]
    loads = threading.Lock()

    def work(index):
        seen = set()
        for turn in range(6):
            if index % 8 == 0:
                with loads:
                    model.load_parameters(versions[turn % 2].parameters())
            y = model(x)[0]
            (version,) = [k for k in (0, 1) if np.allclose(y, expected[k], rtol=0, atol=1e-5)]
            seen.add(version)
        return seen

    with engine(threads=2):
        assert set.union(*in_threads(64, work)) == {0, 1}


def test_a_call_survives_a_reload_while_numpy_converts_its_lengths():
    # NumPy releases the GIL to cast this many. Empty sequences leave few other chances to take it.
    x, lengths = np.ones((8000, 1, 1), "f"), np.zeros(8000, np.int32)
    model = lf.GRU(1, 1, seed=0)
    weights = model.parameters()

    def reload():
        for _ in range(100):
            time.sleep(2e-3)
            model.load_parameters(weights)

    with ThreadPoolExecutor(1) as pool:
        reloads = pool.submit(reload)
        while not reloads.done():
            assert not model(x, None, lengths)[0].any()
        reloads.result()


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_blas_limits_are_left_as_found_and_the_host_multiplies_meanwhile(limit):
    model, square = make_model("blas"), np.ones((200, 200))
    expected = model(hosts.X)[0]

    def work(index):
        for _ in range(3):
            if index:
                assert_close(model(hosts.X)[0], expected, TOLERANCE["float32"])
            else:
                assert (square @ square == 200).all()

    with threadpool_limits(limit, "blas"), engine(threads=2, split="rows", one_caller=False):
        before = hosts.blas_limits()
        in_threads(6, work)
        with pytest.raises(ValueError):
            model(hosts.X[..., :3])
        assert hosts.blas_limits() == before


def test_blas_is_held_to_one_thread_whichever_thread_calls():
    assert run("hosts.print_blas_limits_during_another_threads_call") == "1"


@needs_openmp
def test_a_limit_for_each_thread_is_held_on_the_whole_team_and_put_back():
    run("hosts.multiply_with_limits_for_each_thread")


def test_the_host_can_still_limit_blas_after_another_threads_call():
    assert run("hosts.print_blas_limits_set_after_another_threads_call") == "1"


@needs_linux
def test_memory_is_flat_over_1000_short_lived_threads(backend):
    megabytes, left = map(float, run("hosts.print_growth_over_threads", backend).split())
    assert megabytes < 2
    assert left <= 1


@needs_linux
def test_memory_is_flat_over_10000_shapes(backend):
    assert float(run("hosts.print_growth_over_shapes", backend)) < 5


@needs_linux
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_one_huge_request_does_not_pin_its_workspace(training):
    # Each level's output alone is 51 MB.
    assert float(run("hosts.print_growth_after_a_huge_request", training)) < 20


@pytest.mark.parametrize(
    ("backend", "split"), [("packed", None), ("packed", "units"), ("blas", "rows")]
)
def test_ctrl_c_stops_one_long_call_and_the_model_still_works(backend, split):
    assert run("hosts.interrupt_a_long_call", backend, split) == "interrupted"


@pytest.mark.parametrize(
    ("name", "team"),
    [*((call.__name__, 1) for call in interrupts.CALLS), ("ctc_loss", 2), ("ctc_beam_search", 2)],
)
def test_ctrl_c_stops_losses_searches_and_attention(name, team):
    assert run("interrupts.interrupt", name, team) == "interrupted"


def test_ctrl_c_stops_one_long_call_in_a_forked_worker():
    assert run("hosts.interrupt_a_long_call_in_a_child", "packed", "rows") == "interrupted"
