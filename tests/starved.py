"""Work under a cap on the address space. `processes` runs each function in a fresh interpreter."""

import contextlib
import functools
import importlib
import json
import os
import resource
import tempfile
import threading
from pathlib import Path

import hosts
import numpy as np
import processes
import pytest
from support import assert_same, engine, generator, taking

import lstmfast as lf

X = generator("starved").standard_normal((32, 200, 64), dtype=np.float32)
TOKENS = generator("starved").integers(1, 64, (32, 200))
LENGTHS = np.linspace(1, 200, 32).astype(int)


@contextlib.contextmanager
def room(size):
    """The process may map only this many more bytes."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + int(size), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def training(model, x, **options):
    def job():
        y, state, backward = model.forward(x, rng=0, **options)
        return y, state, backward(y)

    return job


def fitting(**options):
    model = lf.LSTM(64, 256, seed=0)
    optimizer, x = lf.Adam(model), X[:2, :9]

    def job():
        lf.fit(model, x, np.ones((2, 9, 256)), optimizer=optimizer, progress=False, **options)
        return model.parameters()

    return job


def translator():
    return lf.Seq2Seq(lf.GRU(64, 32, seed=0), lf.LSTM(16, 32, seed=0), 64, seed=0)


def language_model():
    return lf.Sequential(
        lf.Embedding(64, 64, seed=0), lf.LSTM(64, 256, seed=0), lf.Dense(256, 64, seed=0)
    )


def large():
    return lf.LSTM(512, 512, seed=0)


def saved(folder, save=lf.save):
    save(large(), path := Path(folder, "model"))
    return path


def state_dict(folder, kind):
    size = 2**20 * int(kind[-2:]) // 8
    header = {
        "weight": {"dtype": kind, "shape": [2**19, 2], "data_offsets": [0, size]},
        "bias": {"dtype": kind, "shape": [2**19], "data_offsets": [size, size * 3 // 2]},
    }
    text, path = json.dumps(header).encode(), Path(folder, "state")
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"?" * (size * 3 // 2))
    return path


def hdf5(folder):
    import h5py

    with h5py.File(path := Path(folder, "weights.h5"), "w") as file:
        file["layers/dense/vars/0"] = X.reshape(64, -1)
    return path


def weights_from(read, *arguments, **options):
    return read(*arguments, **options).parameters()


def call(function, *arguments, **options):
    return lambda: function(*arguments, **options)


# Each builds what it needs, in a folder if it takes one, and returns the work to be starved.
JOBS = {
    "construction": lambda _: lambda: large().parameters(),
    "inference": lambda _: call(lf.GRU(64, 64, 2, bidirectional=True, seed=0), X, None, LENGTHS),
    "training": lambda _: training(lf.LSTM(64, 32, 2, dropout=0.1, seed=0), X, lengths=LENGTHS),
    "recomputing": lambda _: training(language_model(), TOKENS[:4], checkpoint=True),
    "frames": lambda _: training(lf.ConvLSTM((4, 4, 4), 4, seed=0), X[:4].reshape(4, -1, 4, 4, 4)),
    "pooling": lambda _: training(lf.JoinedPool(64, ("mean", "max", "attention")), X),
    "fit": lambda _: fitting(epochs=1, seed=0),
    "loss": lambda _: call(lf.losses.cross_entropy, X, TOKENS, LENGTHS),
    "step": lambda _: call(lambda model: model.stream().step(np.ones(512)), large()),
    "integers": lambda _: call(
        lambda model: lf.quantize(model, "int8")(X[0, :8].ravel()[None]), large()
    ),
    "chunk": lambda _: call(language_model().stream().run, TOKENS[:8].ravel()),
    "many streams": lambda _: call(
        lf.step_many, [m.stream() for m in [language_model()] * 200], TOKENS[0]
    ),
    "generation": lambda _: call(lf.generate, language_model().stream(), TOKENS[0], 9, seed=0),
    "ctc": lambda _: call(lf.losses.ctc, X.reshape(2, -1, 64), TOKENS[:2]),
    "ctc search": lambda _: call(lf.ctc.beam_search, X[:2, :, :3], beam_width=300),
    "attention": lambda _: training(translator(), X[:16], targets=TOKENS[:16, :40]),
    "beam search": lambda _: call(translator().decode, X[:8], max_length=2, beam_width=200),
    "crf loss": lambda _: call(lf.CRF(64).loss, X, TOKENS),
    "viterbi": lambda _: call(lf.CRF(64).decode, X.reshape(1, -1, 64)),
    "save": lambda folder: call(lambda: lf.save(large(), f"{folder}/model")),
    "load": lambda folder: call(weights_from, lf.load, saved(folder)),
    "state dict": lambda folder: call(weights_from, lf.from_torch, state_dict(folder, "F32")),
    "bfloat16": lambda folder: call(weights_from, lf.from_torch, state_dict(folder, "BF16")),
}
PEER_JOBS = {
    "onnx": lambda folder: call(weights_from, lf.from_onnx, saved(folder, lf.to_onnx)),
    "to onnx": lambda folder: call(lambda m: len(lf.to_onnx(m).graph.node), large()),
    "keras": lambda folder: call(
        weights_from, lf.from_keras, hdf5(folder), "dense", activation=None
    ),
}


def starve(prepare):
    """Give the work ever more room. Until it ends well it raises MemoryError and changes nothing,
    so the result is that of work that never lacked any.
    """
    with tempfile.TemporaryDirectory() as folder:
        job, size, failures = prepare(folder), 128e3, 0
        while True:
            try:
                with room(size):
                    result = job()
                break
            except MemoryError:
                size, failures = size * 1.3, failures + 1
        assert_same(result, prepare(folder)())
    assert failures


def starve_each(threads, modules=()):
    """With `modules`, the jobs that need those. An import cannot be starved cleanly."""
    for module in ("numpy.random", "tqdm", *modules):
        importlib.import_module(module)
    # NumPy 2.4 crashes if it cannot allocate an iterator's buffer, so keep those tiny.
    np.setbufsize(256)
    lf.set_num_threads(threads)
    for name, prepare in (PEER_JOBS if modules else JOBS).items():
        print(name, flush=True)
        # What one job leaves free in the heap would feed the next.
        hosts.in_child(functools.partial(starve, prepare))


def reuse_idle_workspace():
    model, x = lf.LSTM(64, 256, seed=0), np.broadcast_to(X[:1], (100, 200, 64))
    lf.set_num_threads(1)
    # A loop's tape, of 130 MB, is kept for its next round, and is too large to serve a shorter x.
    for _ in range(2):
        model.forward(x)
    with room(30e6):
        assert model.forward(x[:50])[0].any()


def start_teams_without_room_for_stacks():
    model, results = lf.LSTM(64, 128, seed=0), []
    lf.set_num_threads(1)
    expected = model(X)
    lf.set_num_threads(64)

    def predict():
        # Enough for the team's workspace and the relay, at 34 MB, but not for 64 stacks of 8 MB.
        with room(60e6):
            results.append(model(X))

    predict()
    # A second caller's team is started by the relay thread.
    caller = threading.Thread(target=predict)
    caller.start()
    caller.join()
    assert_same(results, [expected] * 2)


def start_a_team_with_stacks_beyond_the_cap():
    model = lf.LSTM(64, 128, seed=0)
    with engine():
        expected = model(X)
    forced = engine(threads=2, split="rows", divisible=False, one_caller=False)
    with forced, taking() as taken, room(400e6):
        assert_same(model(X), expected)
    assert "team" not in taken


def run(function, *arguments, **environment):
    """In a fresh interpreter whose large allocations all come from the system, and return to it."""
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("AddressSanitizer cannot work under a cap")
    environment |= {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    return processes.run(function, *arguments, **environment)
