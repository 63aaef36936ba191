"""What host programs do around lstmfast. `processes` runs each in a fresh interpreter.

Libraries are imported inside the functions, as the order of imports and forks is under test.
"""

import importlib
import itertools
import json
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

X = np.random.default_rng(0).standard_normal((16, 20, 24), dtype=np.float32)
ENDLESS = np.broadcast_to(X[:, :1], (16, 10**8, 24))
HANG_SECONDS = 20


def thread_count():
    return len(os.listdir("/proc/self/task"))


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def blas_limits():
    from threadpoolctl import threadpool_info

    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def in_child(function):
    """Fork, and raise unless the child finishes the function."""
    if (child := os.fork()) == 0:
        signal.alarm(HANG_SECONDS)
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "the child hung" if status == -signal.SIGALRM else f"status {status}"


def use_lstmfast(path="team"):
    """Inference and training on a team, split both ways, against the calling thread alone."""
    import lstmfast as lf
    from lstmfast import _runtime

    model = lf.LSTM(24, 64, seed=0)

    def results(threads, split):
        lf.set_num_threads(threads)
        _runtime.force_split(split)
        y, _, backward = model.forward(X)
        return np.concatenate([model(X)[0], backward(y)[0]], axis=2)

    for split in ("rows", "units"):
        _runtime.pop_paths()
        np.testing.assert_allclose(results(2, split), results(1, None), atol=1e-5)
        assert path in _runtime.pop_paths() or not _runtime.HAS_OPENMP


def use_torch():
    import torch

    torch.set_num_threads(2)
    assert torch.ones(2**20).exp().log().mean().item() > 0.99


def use_sklearn():
    from sklearn.cluster import KMeans

    points = np.repeat([[0.0], [1.0]], 2000, axis=0)
    assert KMeans(2, n_init=1, random_state=0).fit(points).inertia_ == 0


def use_libgomp():
    """As a library does that shares the system's OpenMP runtime with us."""
    import ctypes

    members = []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(members.append)
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(body, None, 2, 0)
    assert len(members) == 2


def in_order(*steps):
    """Each step is "import NAME" or the NAME of a `use_` function. "fork" uses ours in a child."""
    for step in steps:
        if step == "fork":
            assert thread_count() > 1, "there is no pool for the child to inherit"
            in_child(lambda: use_lstmfast("relay"))
        elif step.startswith("import "):
            importlib.import_module(step.removeprefix("import "))
        else:
            globals()[f"use_{step}"]()


def fork_a_loaded_model(backend):
    """As gunicorn --preload does, and then as a worker's own pool of processes does."""
    from support import engine

    import lstmfast as lf

    model = lf.LSTM(24, 64, backend=backend, seed=0)

    def work():
        with engine(threads=2, split="units"):
            np.testing.assert_allclose(model(X)[0], expected, atol=1e-5)

    expected = model(X)[0]
    work()
    in_child(lambda: (work(), in_child(work), work()))
    work()


def fork_among_busy_threads(backend):
    from support import engine

    import lstmfast as lf

    model = lf.Sequential(lf.LSTM(24, 64, backend=backend, seed=0), lf.Dense(64, 4, seed=0))
    weights, expected, stop = model.parameters(), model(X)[0], threading.Event()

    def repeat(function, *arguments):
        while not stop.is_set():
            function(*arguments)

    def child():
        assert blas_limits() == limits
        model.load_parameters(weights)
        np.testing.assert_allclose(model(X)[0], expected, atol=1e-5)
        assert blas_limits() == limits

    sys.setswitchinterval(1e-4)
    with engine(threads=2, split="units", one_caller=False):
        limits = blas_limits()
        for work in [(model, X), (model.forward, X), (model.load_parameters, weights)]:
            threading.Thread(target=repeat, args=work, daemon=True).start()
        for _ in range(12):
            time.sleep(0.002)
            in_child(child)
        stop.set()


def fork_among_tiny_blas_products():
    """They spend much of their time under OpenBLAS's own lock."""
    import lstmfast as lf

    lf.set_num_threads(1)
    model = lf.RNN(2, 4, return_sequences=False, backend="blas")
    x = np.broadcast_to(np.ones(2, np.float32), (13, 10**9, 2))
    model(x[:, :2])
    for _ in range(3):
        threading.Thread(target=model, args=(x,), daemon=True).start()
    for _ in range(40):
        in_child(lambda: model(x[:, :2]))
    os._exit(0)


def print_blas_limits_during_another_threads_call():
    import lstmfast as lf

    model = lf.LSTM(24, 256, return_sequences=False, backend="blas")
    model(X)
    threading.Thread(target=model, args=(ENDLESS,), daemon=True).start()
    deadline = time.monotonic() + HANG_SECONDS / 4
    # NumPy's own copy of BLAS is never called, and is left alone.
    while min(limits := blas_limits()) > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    print(min(limits), flush=True)
    os._exit(0)


def print_blas_limits_set_after_another_threads_call():
    from threadpoolctl import threadpool_limits

    import lstmfast as lf

    model, called = lf.LSTM(24, 8, backend="blas"), threading.Event()
    # It lives on, as a server's threads do.
    threading.Thread(target=lambda: (model(X), called.set(), time.sleep(60)), daemon=True).start()
    called.wait()
    with threadpool_limits(1, "blas"):
        print(max(blas_limits()))


def share_one_core(disbands):
    """Prints the paths of forced splits whose two threads keep taking the core from each other."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from support import assert_same, engine, taking

    import lstmfast as lf

    model, x = lf.LSTM(24, 64, backend="packed", seed=0), np.tile(X, (1, 5, 1))
    expected = model(x)
    with engine(threads=2, split="units", disbands=disbands), taking() as taken:
        for _ in range(10):
            assert_same(model(x), expected)
    print(*taken, sep=",")


def threads_before_any_team():
    """A sanitizer starts a thread of its own with the first, which wakes by itself."""
    (first := threading.Thread()).start()
    first.join()
    time.sleep(0.05)
    return set(os.listdir("/proc/self/task"))


def call_from_many_threads():
    """Callers take turns and stay alive, as a server's do. Then one goes on alone."""
    from support import assert_same, engine, taking

    import lstmfast as lf

    model, turns, results = lf.LSTM(24, 32, backend="packed", seed=0), threading.Semaphore(0), []

    def call():
        results.append(model(X[:4, :2]))

    def expect_one_pool(callers):
        """Workers that were told to end take a moment to."""
        deadline = time.monotonic() + HANG_SECONDS / 4
        while thread_count() - before - callers > 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert thread_count() - before - callers == 3

    # Packing the weights would take fewer threads than the calls, and so start the relay.
    with engine():
        call()
    before = len(threads_before_any_team())
    with engine(threads=4, split="rows"):
        with taking("team") as taken:
            call()
        assert "relay" not in taken
        expect_one_pool(0)
        with taking("relay"):
            for _ in range(10):
                work = lambda: (call(), turns.release(), threading.Event().wait())  # noqa: E731
                threading.Thread(target=work, daemon=True).start()
                turns.acquire()
        call()
        expect_one_pool(10)
        for _ in range(256):
            call()
        with taking("team") as taken:
            call()
        assert "relay" not in taken
        expect_one_pool(10)
    assert_same(results, results[:1] * len(results))


def wake_teams_of_several_widths(forks):
    """Of 16 threads, a batch of n sequences takes n. The kernel counts each thread's sleeps."""
    from support import assert_same, engine

    import lstmfast as lf

    model, not_workers = lf.LSTM(24, 8, backend="packed", seed=0), threads_before_any_team()
    expected = model(X)[0]

    def sleeps():
        """Once all the workers are asleep."""
        while True:
            time.sleep(0.02)
            others = set(os.listdir("/proc/self/task")) - not_workers
            others.discard(str(threading.get_native_id()))
            texts = {task: Path(f"/proc/self/task/{task}/status").read_text() for task in others}
            if all("State:\tS" in text for text in texts.values()):
                return {
                    task: text.split("voluntary_ctxt_switches")[1] for task, text in texts.items()
                }

    def count_woken(*widths):
        before = sleeps()
        for width in widths * 5:
            assert_same(model(X[:width])[0], expected[:width])
        after = sleeps()
        assert after.keys() == before.keys(), "threads were started or ended"
        return sum(after[task] != before[task] for task in after)

    def count():
        with engine(threads=16, split="rows"):
            for width in (16, 2, 16):
                model(X[:width])
            found = [count_woken(*own) for own in [(2,), (3,), (2, 3), (16, 2), (5, 2), (2,), (1,)]]
        assert found == [1, 2, 2, 15, 4, 1, 0], found

    in_child(count) if forks else count()


def print_cores_of_the_relay():
    use_lstmfast()
    known = set(os.listdir("/proc/self/task"))
    (caller := threading.Thread(target=use_lstmfast, args=("relay",))).start()
    caller.join()
    (relay,) = set(os.listdir("/proc/self/task")) - known - {str(caller.native_id)}
    print(sorted(os.sched_getaffinity(int(relay))))


def multiply_with_limits_for_each_thread():
    """With a stand-in for MKL, which keeps each thread's limit, and 0 for those that have none."""
    import ctypes
    from types import SimpleNamespace
    from unittest import mock

    from support import engine

    import lstmfast as lf

    limits, held = {threading.get_native_id(): 5}, set()

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    def swap(limit):
        thread = threading.get_native_id()
        before, limits[thread] = limits.get(thread, 0), limit
        held.update([thread] * (limit == 1))
        return before

    importlib.import_module("scipy.linalg")
    with mock.patch("ctypes.PyDLL", lambda _: SimpleNamespace(MKL_Set_Num_Threads_Local=swap)):
        model = lf.LSTM(24, 64, backend="blas")
        model(X)
    with engine(threads=2, split="rows"):
        model(X)
    assert held == set(limits) and sorted(limits.values()) == [0, 5], limits


def print_default_threads(cores=None):
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import lstmfast as lf

    print(lf.get_num_threads())


def print_growth_over_threads(backend):
    """Megabytes and threads that are left after 1,000 threads have each made a call."""
    from support import engine

    import lstmfast as lf

    model = lf.LSTM(24, 32, backend=backend)

    def after(count):
        for _ in range(count):
            thread = threading.Thread(target=model, args=(X[:4, :3],))
            thread.start()
            thread.join()
        time.sleep(0.05)  # A team outlives the join of the thread that led it.
        return np.array([resident_megabytes(), thread_count()])

    with engine(threads=2, split="rows"):
        before = after(100)
        print(*after(1000) - before)


def print_growth_over_shapes(backend):
    import lstmfast as lf

    model = lf.Sequential(lf.GRU(2, 4, backend=backend), lf.Dense(4, 1, backend=backend))
    x = np.ones((100, 100, 2), np.float32)
    for count, index in enumerate(np.random.default_rng(0).permutation(10_000)):
        # The first shapes fill the 8 MB that the pool of workspaces keeps.
        if count == 1000:
            before = resident_megabytes()
        model(x[: 1 + index // 100, : 1 + index % 100])
    print(resident_megabytes() - before)


def print_growth_after_a_huge_request(training):
    import lstmfast as lf

    model = lf.Sequential(lf.RNN(2, 16, 3, bidirectional=True), lf.Dense(32, 32), lf.MeanPool())

    def request(batch, steps):
        x = np.ones((batch, steps, 2), np.float32)
        if training:
            y, _, backward = model.forward(x)
            backward(y)
        else:
            model(x)

    request(2, 10)
    before = resident_megabytes()
    request(100, 4000)
    print(resident_megabytes() - before)


def interrupt_a_long_call(backend, split):
    """The call would take hours, so only an interrupt inside it lets this end."""
    from support import engine

    import lstmfast as lf

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = lf.LSTM(24, 256, return_sequences=False, backend=backend)
    expected = model(X)[0]
    with engine(threads=2 if split else 1, split=split):
        limits = blas_limits()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model(ENDLESS)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        np.testing.assert_allclose(model(X)[0], expected, atol=1e-5)
    assert blas_limits() == limits


def interrupt_a_long_call_in_a_child(backend, split):
    importlib.import_module("lstmfast")
    in_child(lambda: interrupt_a_long_call(backend, split))


def print_modules_after_a_prediction(path):
    import lstmfast as lf

    lf.load(path, backend="packed")(X)
    print(*sys.modules)


def print_resumed_outputs(folder, state, x):
    """From a model's file and a state as JSON, and from a pickled stream."""
    import lstmfast as lf

    restored = lf.load(f"{folder}/model").stream(json.loads(state))
    unpickled = pickle.loads(Path(folder, "stream").read_bytes())
    print(json.dumps([stream.run(x).tolist() for stream in (restored, unpickled)]))


def constant_model(value):
    import lstmfast as lf

    return lf.Embedding(1000, 250, parameters={"weight": np.full((1000, 250), value)})


def save_for_ever(path):
    import lstmfast as lf

    for count in itertools.count(1):
        lf.save(constant_model(count), path)
        print(count, flush=True)


def save_to_a_full_disk(path, fatal):
    """Past its file size limit a process is killed inside the write, or else the write fails."""
    import lstmfast as lf

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        lf.save(constant_model(1), path)
    except OSError as error:
        print(error)
