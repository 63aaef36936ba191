"""Long compiled calls that a signal stops. `processes` runs each in a fresh interpreter."""

import signal

import numpy as np
from support import assert_same, engine

import lstmfast as lf
from lstmfast import _crf, _ctc
from lstmfast.graph import steps
from lstmfast.graph.axes import Extent
from lstmfast.graph.batches import Batch
from lstmfast.graph.lowering.schedule import Target
from lstmfast.graph.plans import plan
from lstmfast.graph.primitives import apply, recur
from lstmfast.graph.sections import Section
from lstmfast.graph.values import Rows, placeholder
from lstmfast.graph.weights import Owner, Vector


def ctc_loss(size):
    frames = 4000 if size > 1 else 50
    logits, labels = np.zeros((size, frames, 3), np.float32), np.ones((size, frames // 3), np.intp)
    lengths, counts = np.full(size, frames), np.full(size, frames // 3)
    return lambda: _ctc.loss(logits, lengths, labels, counts, np.ones(size), 0)


def ctc_beam_search(size):
    """The caller's own sequence is empty, so on a team it has only the other to wait for."""
    scores = np.log(np.random.default_rng(0).dirichlet(np.ones(30), (2, 20 * size)))
    return lambda: _ctc.beam_search(scores, np.array([0, 20 * size]), 0, size, 1)[1:]


def crf_arguments(size):
    zeros = np.zeros((size, size))
    return _crf.Chain(zeros, zeros[0], zeros[0]), np.zeros((1, 4 * size, size))


def crf_loss(size):
    (chain, scores), tags = crf_arguments(size), np.zeros((1, 4 * size), np.intp)
    return lambda: chain.loss(scores, None, tags, None)[1]


def crf_decode(size):
    chain, scores = crf_arguments(size)
    return lambda: chain.best_paths(scores, None)


def attention(size):
    x, score = np.ones((1, 4 * size, 256), np.float32), Vector(Owner(0, ""), "score", (256,))
    keys, queries = (placeholder("x", (256,), x.dtype, rows) for rows in (Rows.STEP, Rows.TARGET))
    y = steps.attend(keys, None, score, queries=queries).output
    section = Section([keys, queries], [y], Target(x.dtype, lf.get_config()["isa"], "packed"))
    values = {keys: x, queries: x, score: x[0, 0], y: np.zeros_like(x)}
    batch = Batch(1, 4 * size, others={Rows.TARGET: Extent(4 * size)})
    return lambda: (section.infer(values, batch), values[y].copy())


def planned(y, x):
    signature = plan({"x": x}, {"y": y}, Target(x.dtype, lf.get_config()["isa"], "packed"))
    ones = np.ones(x.shape, x.dtype)
    return lambda: signature.call(ones)


def cell_along_fixed_axes(size):
    lstm, x = lf.LSTM(1, 512, seed=0), placeholder("x", (1, 20 * size, 1), np.float32)
    weights = {name.removesuffix("_l0"): array for name, array in lstm.parameters().items()}
    states = [np.zeros((1, 1, 512), np.float32)] * 2
    return planned(recur(lstm._cell, x, [weights], [False], states)[1][0], x)


def long_map(size):
    y = x = placeholder("x", (size, 4096), np.float32)
    for _ in range(40):
        y = apply("sin", y)
    return planned(y, x)


CALLS = [
    ctc_loss,
    ctc_beam_search,
    crf_loss,
    crf_decode,
    attention,
    cell_along_fixed_axes,
    long_map,
]


def interrupt(name, threads):
    """A call that ran to its end would handle the waiting signals once, and then return."""
    short, long = (globals()[name](size) for size in (1, 1500))
    expected, handled = short(), []

    def stop_at_the_second(_, frame):
        # A compiled call has no frame of its own, while NumPy's Python functions do.
        handled.append(frame.f_code.co_name in ("<lambda>", "infer"))
        if sum(handled) == 2 and handled[-1]:
            raise KeyboardInterrupt

    signal.signal(signal.SIGPROF, stop_at_the_second)
    with engine(threads=threads, split="rows", divisible=False):
        try:
            signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)
            long()
        except KeyboardInterrupt:
            print("interrupted")
        signal.setitimer(signal.ITIMER_PROF, 0)
        assert_same(short(), expected)
