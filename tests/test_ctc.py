"""CTC's loss and decoders, against every path spelled out."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import pytest
from scipy.special import log_softmax
from support import assert_close, assert_same, engine, generator

import lstmfast as lf
from lstmfast.losses import ctc


def every_reading(logits, blank):
    """Each label sequence's probability, and how much of it passes each frame's classes."""
    scores, (steps, classes) = log_softmax(logits, axis=1), logits.shape
    totals, passing = defaultdict(float), defaultdict(lambda: np.zeros(logits.shape))
    for path in itertools.product(range(classes), repeat=steps):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        probability = np.exp(scores[range(steps), path].sum())
        totals[labels] += probability
        passing[labels][range(steps), path] += probability
    return totals, passing


def recursion(logits, labels):
    """−log P(labels) from the textbook's table of states, with blank 0."""
    states = np.zeros(2 * len(labels) + 1, int)
    states[1::2] = labels
    skips = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    alpha = np.r_[0, np.full(len(states) - 1, -np.inf)]
    for scores in log_softmax(logits.astype(float), axis=1):
        padded = np.r_[-np.inf, -np.inf, alpha]
        ways = [alpha, padded[1:-1], np.where(skips, padded[:-2], -np.inf)]
        alpha = np.logaddexp.reduce(ways) + scores[states]
    return -np.logaddexp.reduce(alpha[-2:])


def ragged_batch(classes=7, dtype="float64"):
    rng = generator("ctc", classes)
    targets = [rng.integers(1, classes, count) for count in (33, 0, 16, 15, 1, 8)]
    lengths = np.array([70, 5, 40, 64, 1, 17])
    return (3 * rng.standard_normal((6, 70, classes))).astype(dtype), targets, lengths


@pytest.mark.parametrize("blank", [0, 1, 2])
def test_the_loss_and_gradient_are_those_of_every_path_added_up(blank, dtype, each_isa):
    logits = generator(blank).standard_normal((5, 3)).astype(dtype)
    totals, passing = every_reading(logits.astype(float), blank)
    loss, gradient = ctc(np.stack([logits] * len(totals)), list(totals), blank=blank)
    expected = [lf.losses.softmax(logits) - passing[labels] / totals[labels] for labels in totals]
    tolerance = 1e-12 if dtype == "float64" else 2e-6
    assert gradient.dtype == dtype
    assert loss == pytest.approx(-np.log(list(totals.values())).mean(), tolerance)
    assert_close(gradient, np.array(expected) / len(totals), tolerance)


@pytest.mark.parametrize("classes", [2, 7, 40, 300])
def test_long_targets_match_the_textbook_recursion_and_its_differences(classes, each_isa):
    logits, targets, lengths = ragged_batch(classes)

    def expected(logits):
        rows = zip(logits, lengths, targets, strict=True)
        return np.mean([recursion(row[:length], labels) for row, length, labels in rows])

    loss, gradient = ctc(logits, targets, lengths)
    nudge = 1e-5 * generator("nudge").standard_normal(logits.shape)
    assert loss == pytest.approx(expected(logits), 1e-12)
    rise = expected(logits + nudge) - expected(logits - nudge)
    assert 2 * np.vdot(gradient, nudge) == pytest.approx(rise, 1e-6)
    single = ctc(logits.astype("float32"), targets, lengths)
    assert single[0] == pytest.approx(loss, 1e-6)
    assert_close(single[1], gradient, 1e-4)


def test_thousands_of_frames_do_not_underflow_in_float32():
    rng = generator("long")
    logits, targets = 5 * rng.standard_normal((1, 5000, 30)), rng.integers(1, 30, (1, 400))
    (loss, gradient), exact = ctc(logits.astype("float32"), targets), ctc(logits, targets)
    assert loss == pytest.approx(exact[0], 1e-6) and loss > 10_000
    assert_close(gradient, exact[1], 5e-3)


def test_padding_layout_and_threads_change_nothing():
    logits, targets, lengths = ragged_batch()
    expected = ctc(logits, targets, lengths)
    padding = np.arange(70) >= lengths[:, None]
    logits[padding] = np.nan
    padded = np.full((6, 40), -(10**9))
    for row, labels in zip(padded, targets, strict=True):
        row[: len(labels)] = labels
    with engine(threads=3, split="rows"):
        counts = list(map(len, targets))
        loss, gradient = ctc(logits.swapaxes(0, 1), padded, lengths, counts, batch_first=False)
    assert_same((loss, gradient.swapaxes(0, 1)), expected)
    assert not expected[1][padding].any()


def test_a_weight_counts_like_repeating_the_sequence():
    logits, targets, lengths = ragged_batch()
    rows = [0, 2, 2, 2, 3]
    expected = ctc(logits[rows], [targets[row] for row in rows], lengths[rows])[0]
    logits[1], targets[4] = np.nan, [99] * 5
    loss, gradient = ctc(logits, targets, lengths, sample_weight=[1, 0, 3, 1, 0, 0])
    assert loss == pytest.approx(expected) and not gradient[[1, 4, 5]].any()


def test_an_input_too_short_is_named_or_else_skipped_and_counted():
    logits, targets = generator("short").standard_normal((3, 3, 4)), [[1, 2, 3], [1, 1, 2], [2]]
    with pytest.raises(ValueError, match="sequence 1 has 3 frames, but its target needs 4"):
        ctc(logits, targets)
    skipped = []
    loss, gradient = ctc(logits, targets, skipped=skipped)
    assert skipped == [1] and not gradient[1].any()
    assert_same((loss, gradient[::2]), ctc(logits[::2], targets[::2]))
    assert ctc(logits[1:2], targets[1:2], skipped=skipped)[0] == 0 and skipped == [1, 0]


def test_empty_targets_inputs_and_batches_work():
    logits = generator("empty").standard_normal((2, 4, 3))
    silence = -log_softmax(logits, axis=2)[0, :, -1].sum()
    assert ctc(logits, [[], []], [4, 0], blank=-1)[0] == pytest.approx(silence / 2)
    assert ctc(logits[:0], np.empty((0, 0)))[0] == ctc(logits[:, :0], [[], []])[0] == 0
    assert lf.ctc.greedy(logits[:0]) == lf.ctc.beam_search(logits[:0]) == []
    [[(labels, log_probability)], _] = lf.ctc.beam_search(logits[:, :0])
    assert len(labels) == log_probability == len(lf.ctc.greedy(logits[:, :0])[0]) == 0


def test_minus_infinity_bans_a_class_and_nan_is_not_hidden(dtype):
    logits = np.zeros((1, 2, 3), dtype)
    logits[..., 2] = -np.inf
    loss, gradient = ctc(logits, [[1]])
    assert loss == pytest.approx(-np.log(3 / 4)) and np.isfinite(gradient).all()
    assert ctc(logits, [[2]])[0] == np.inf
    assert [r.labels.tolist() for r in lf.ctc.beam_search(logits, top=9)[0]] == [[1], []]
    logits[0, 1, 2] = np.nan
    assert np.isnan(ctc(logits, [[1]])[0])
    for decode in (lf.ctc.greedy, lf.ctc.beam_search):
        with pytest.raises(ValueError, match="got nan in sequence 0 at step 1"):
            decode(logits)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"targets": [[1], [2, 0]]}, r"not the blank, 0, got 0 at index \(1, 1\)"),
        ({"targets": [[1], [3]], "blank": -1}, "not the blank, 3, got 3"),
        ({"targets": [[4], [1]]}, "from 0 to 3 .* got 4"),
        ({"targets": [[1], [-1]]}, "got -1"),
        ({"targets": [[1], [2**40]]}, "got 1099511627776"),
        ({"targets": [[1], [1.5]]}, "whole numbers"),
        ({"targets": [1, 2]}, "targets must be 2 label sequences"),
        ({"targets": [[1], [2, 3]], "target_lengths": [1, 2]}, "target_lengths must be None"),
        ({"target_lengths": [1, 2]}, "target_lengths must be from 0 to 1"),
        ({"lengths": [5, 6]}, "lengths must be from 0 to 5"),
        ({"blank": 4}, "blank must be at most 3"),
        ({"logits": np.zeros((5, 4))}, r"logits must have shape \(batch, time, classes\)"),
        ({"skipped": True}, "skipped must be a list"),
    ],
)
def test_bad_arguments_are_refused_before_any_compiled_code_runs(given, message, monkeypatch):
    monkeypatch.setattr(lf.losses, "_ctc", None)
    with pytest.raises((ValueError, TypeError), match=message):
        ctc(**{"logits": np.zeros((2, 5, 4)), "targets": [[1], [2]]} | given)


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_every_reading_with_its_whole_probability(blank, dtype):
    logits, lengths = generator("wide").standard_normal((3, 5, 3)).astype(dtype), [5, 2, 4]
    with engine(threads=2, split="rows"):
        found = lf.ctc.beam_search(logits, lengths, beam_width=99, top=99, blank=blank)
    for readings, row, length in zip(found, logits, lengths, strict=True):
        totals = every_reading(row[:length].astype(float), blank)[0]
        assert [tuple(r.labels) for r in readings] == sorted(totals, key=totals.get, reverse=True)
        assert {tuple(labels): np.exp(p) for labels, p in readings} == pytest.approx(totals, 1e-5)


@pytest.mark.parametrize(("width", "classes"), [(1, 4), (3, 3), (8, 3), (5, 20)])
def test_a_narrow_beam_prunes_like_a_search_over_dictionaries(width, classes):
    logits = generator("narrow").standard_normal((60, 4, classes))
    found = lf.ctc.beam_search(logits, beam_width=width, top=width, batch_first=False)
    for readings, row in zip(found, logits.swapaxes(0, 1), strict=True):
        beam = {(): (1.0, 0.0)}
        for p in lf.losses.softmax(row):
            grown = defaultdict(lambda: np.zeros(2))
            for prefix, (blank, labelled) in beam.items():
                grown[prefix] += (blank + labelled) * p[0], labelled * p[prefix[-1:] or 0]
                for label in range(1, classes):
                    before = blank + labelled * (prefix[-1:] != (label,))
                    grown[(*prefix, label)][1] += before * p[label]
            beam = dict(sorted(grown.items(), key=lambda item: -item[1].sum())[:width])
        assert [tuple(r.labels) for r in readings] == list(beam)
        assert_close(
            [r.log_probability for r in readings], list(np.log([*map(sum, beam.values())]))
        )


def test_greedy_merges_repeats_then_drops_blanks_and_ignores_padding():
    logits = np.eye(3)[[[0, 0, 2, 0, 1, 1], [2, 1, 1, 0, 0, 0]]]
    logits[1, 3:] = np.nan
    found = lf.ctc.greedy(logits.swapaxes(0, 1), [6, 3], blank=2, batch_first=False)
    assert [labels.tolist() for labels in found] == [[0, 0, 1], [1]]


@pytest.mark.parametrize("batch_first", [True, False])
def test_fit_learns_to_read_unaligned_labels(batch_first):
    rng = generator("fit")
    y = [rng.integers(1, 4, rng.integers(0, 5)) for _ in range(64)]
    held = [
        [0, *(k for label in labels for k in [label] * rng.integers(1, 4) + [0])] for labels in y
    ]
    x = [np.eye(4)[frames] for frames in held]
    model = lf.Sequential(lf.GRU(4, 16, batch_first=batch_first, seed=0), lf.Dense(16, 4, seed=0))
    options = {"optimizer": lf.Adam(model, 0.03), "epochs": 30, "seed": 0, "progress": False}
    lf.fit(model, x, y, loss="ctc", batch_size=16, **options)
    found = lf.ctc.greedy(model(x)[0], list(map(len, x)), batch_first=batch_first)
    assert list(map(list, found)) == list(map(list, y))

    y[40], skipped = [1] * 50, []
    with pytest.raises(ValueError, match=r"(?s)sequence 8 has .* batch 2"):
        lf.evaluate(model, x, y, loss="ctc")
    assert lf.evaluate(model, x, y, loss=functools.partial(ctc, skipped=skipped)) < 0.1
    assert len(skipped) == 1


def spoken(probabilities):
    return [reading.labels.tolist() for (reading,) in lf.ctc.beam_search(probabilities, [12, 7])]


@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
def test_probabilities_are_refused_and_their_logarithms_are_read(kind):
    path = np.eye(11)[[3, 3, 0, 0, 7, 7, 0, 0, 1, 1, 0, 0]]
    probabilities = np.exp(log_softmax(7 * np.stack([path, path]), axis=2)).astype(kind)
    probabilities[1, 7:] = 9  # padding
    for use in (spoken, lambda frames: ctc(frames, [[3], [3]], [12, 7])):
        with pytest.raises(ValueError, match=r"got probabilities.*np\.log.*Softmax"):
            use(probabilities)
    assert spoken(np.log(probabilities)) == [[3, 7, 1], [3, 7]]
    # The likeliest class is the same either way.
    assert lf.ctc.greedy(probabilities)[0].tolist() == [3, 7, 1]
    with pytest.raises(ValueError, match="got probabilities"):
        lf.ctc.beam_search([[[0.25, 0.75]], [[1, 0]]], batch_first=False)


@pytest.mark.parametrize(
    "logits",
    [
        np.zeros((9, 4)),
        np.ones((9, 1)),
        generator().random((9, 4)),
        [[0.5, 0.501]],
        [[0.5, 0.5], [-1.0, 2.0]],
        [[0.5, 0.5], [0.1, 0.2]],
        [[0.0, -np.inf]],
    ],
)
def test_logits_that_resemble_probabilities_are_taken(logits):
    expected = log_softmax(logits, axis=1)[:, 0].sum()
    assert ctc([logits], [[]])[0] == pytest.approx(-expected)
    assert lf.ctc.beam_search([logits])[0]


def starts_of(path, blank):
    return [t for t, label in enumerate(path) if label != blank and (not t or label != path[t - 1])]


@pytest.mark.parametrize("blank", [0, 2])
def test_each_labels_frame_is_where_its_likeliest_alignment_begins_it(blank):
    logits, lengths = 2 * generator(blank).normal(size=(4, 6, 3)), [6, 0, 5, 1]
    options = {"blank": blank, "return_frames": True}
    greedy = lf.ctc.greedy(logits, lengths, **options)
    beams = lf.ctc.beam_search(logits, lengths, beam_width=200, top=200, **options)
    for scores, length, timed, readings in zip(logits, lengths, greedy, beams, strict=True):
        paths = itertools.product(range(3), repeat=length)
        best = {}
        for path in sorted(paths, key=lambda path: scores[range(length), list(path)].sum()):
            starts = starts_of(path, blank)
            best[tuple(path[t] for t in starts)] = starts
        assert {tuple(own.labels): own.frames.tolist() for own in readings} == best
        assert timed.frames.tolist() == starts and best[tuple(timed.labels)] == starts


@pytest.mark.parametrize("width", [1, 3])
def test_a_narrow_beam_finds_the_same_readings_with_frames_that_can_spell_them(width):
    logits, options = generator().normal(size=(8, 60, 4)), {"beam_width": width, "top": width}
    plain = lf.ctc.beam_search(logits, **options)
    timed = lf.ctc.beam_search(logits, return_frames=True, **options)
    pairs = zip(itertools.chain(*plain), itertools.chain(*timed), strict=True)
    for reading, (labels, total, frames) in pairs:
        assert_same(list(reading), [labels, total])
        assert (np.diff(frames) > (np.diff(labels) == 0)).all() and 0 <= frames[0] < frames[-1] < 60
