"""Long compiled calls that a signal stops. `processes` runs each in a fresh interpreter."""

import signal

import numpy as np
from support import assert_same, engine

from lstmfast import _crf, _ctc
from lstmfast._cross_attention import Attention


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
    return np.zeros((1, 4 * size, size)), np.array([4 * size]), np.zeros((size, size))


def crf_loss(size):
    scores, *others = crf_arguments(size)
    return lambda: _crf.forward_backward(scores if size > 1 else scores.copy(), *others, np.ones(1))


def crf_decode(size):
    arguments = crf_arguments(size)
    return lambda: _crf.viterbi(*arguments)


def attention(size):
    keys, weights = np.ones((1, 4 * size, 256), np.float32), np.empty((4 * size,) * 2, np.float32)
    attend, span = Attention(keys, keys, keys[0, :1], None, None), np.array([[0], [4 * size]])
    return lambda: (attend.run(keys[0], weights, outputs := 0 * keys[0], *span), outputs)


CALLS = [ctc_loss, ctc_beam_search, crf_loss, crf_decode, attention]


def interrupt(name, threads):
    """A call that ran to its end would handle the waiting signals once, and then return."""
    short, long = (globals()[name](size) for size in (1, 1500))
    expected, handled = short(), []

    def stop_at_the_second(_, frame):
        # A compiled call has no frame of its own, while NumPy's Python functions do.
        handled.append(frame.f_code.co_name == "<lambda>")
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
