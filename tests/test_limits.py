"""Each limit of docs/limits.md is refused in little memory, and its memory formulas hold."""

import numpy as np
import processes
import pytest
import starved

import lstmfast as lf

WIDEST = 2**28
ONE = np.ones((1, 1, 2), np.float32)


def translator():
    return lf.Seq2Seq(lf.GRU(2, 2), lf.GRU(2, 2), 2)


def go_past_each_limit():
    endless = np.broadcast_to(ONE, (1, 2**59, 2))
    attempts = [
        ("input_size must be at most 268435456", lambda: lf.LSTM(WIDEST + 1, 1)),
        ("hidden_size must be at most 268435456", lambda: lf.GRU(1, WIDEST + 1)),
        ("proj_size must be at most 268435456", lambda: lf.LSTM(1, 1, proj_size=WIDEST + 1)),
        ("output_size must be at most 268435456", lambda: lf.Dense(1, WIDEST + 1)),
        ("input_shape must .* at most 268435456", lambda: lf.ConvLSTM((2**14, 2**14, 2), 1)),
        ("268435456", lambda: lf.ConvLSTM((2**14, 2**14, 1), 2)),
        ("268435456", lambda: lf.Conv2D((2**14, 2**14, 1), 2)),
        ("268435456", lambda: lf.Conv2D((2, 2, 2), 1, kernel_size=2**14 - 1)),
        ("num_layers must be at most 1000", lambda: lf.RNN(1, 1, 1001)),
        ("thread count must be at most 1024", lambda: lf.set_num_threads(1025)),
        ("beam_width must be at most", lambda: lf.ctc.beam_search(ONE, beam_width=2**20 + 1)),
        (
            "beam_width must be at most",
            lambda: translator().decode(ONE, max_length=1, beam_width=2**20 + 1),
        ),
        ("more than memory can address", lambda: lf.GRU(2, 1, return_sequences=False)(endless)),
        ("allocate", lambda: lf.LSTM(2**20, 2**20)),
        ("allocate", lambda: lf.Embedding(2**40, 2)),
        ("allocate", lambda: lf.GRU(2, 1)(endless[:, : 2**40])),
    ]
    for number, (cause, attempt) in enumerate(attempts):
        error = MemoryError if "allocate" in cause or "memory" in cause else ValueError
        print(number, flush=True)
        with pytest.raises(error, match=cause), starved.room(20e6):
            attempt()


def work_within_the_formulas():
    """Each job runs in 1.1 times its formula's room and 16 MB, and not in 0.7 times."""
    batch, time, inputs, units = 128, 250, 128, 256
    x = np.ones((batch, time, inputs), np.float32)
    dy = np.ones((batch, time, units), np.float32)
    logits, labels = np.zeros((1, 4000, 4), np.float32), np.tile([1, 2], (1, 1000))
    lf.set_num_threads(1)

    def kept(kind):
        return lambda: kind(inputs, units).forward(x)[2](dy, input_grad=False)

    jobs = {
        "inference": (4 * dy.size, lambda: lf.LSTM(inputs, units, 2)(x)),
        "lstm": (4 * (x.size + 7 * dy.size), kept(lf.LSTM)),
        "gru": (4 * (x.size + 6 * dy.size), kept(lf.GRU)),
        "rnn": (4 * (x.size + 2 * dy.size), kept(lf.RNN)),
        "ctc": (4 * 2 * 4000 * 2000, lambda: lf.losses.ctc(logits, labels)),
        "ctc search": (48 * 4000 * 256, lambda: lf.ctc.beam_search(logits, beam_width=256)),
    }
    for name, (size, job) in jobs.items():
        print(name, flush=True)

        def try_both(size=size, job=job):
            with pytest.raises(MemoryError), starved.room(0.7 * size):
                job()
            with starved.room(1.1 * size + 16e6):
                job()

        starved.hosts.in_child(try_both)


@processes.needs_linux
@pytest.mark.parametrize("function", [go_past_each_limit, work_within_the_formulas])
def test_the_limits_hold_under_a_memory_cap(function):
    starved.run(f"test_limits.{function.__name__}")
