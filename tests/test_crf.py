"""The CRF against a sum over every path."""

import itertools
import re

import numpy as np
import pytest
from scipy.special import logsumexp
from support import engine

import lstmfast as lf

TAGS, LENGTHS = 3, [4, 1, 0, 3]


def problem(spread=1.0):
    rng = np.random.default_rng(0)
    shapes = {"transitions": (TAGS, TAGS), "start": TAGS, "end": TAGS}
    weights = {name: spread * rng.standard_normal(shape) for name, shape in shapes.items()}
    scores, tags = spread * rng.standard_normal((4, 4, TAGS)), rng.integers(TAGS, size=(4, 4))
    padding = np.arange(4) >= np.array(LENGTHS)[:, None]
    scores[padding], tags[padding] = np.nan, -7
    return weights, scores, tags


def crf_with(weights):
    return lf.CRF(TAGS, dtype="float64", parameters=weights)


def log_probabilities(weights, scores):
    """Of every path through one sequence's (time, tags) scores."""
    paths = list(itertools.product(range(TAGS), repeat=len(scores)))
    totals = [
        weights["start"][path[0]]
        + sum(scores[step, tag] for step, tag in enumerate(path))
        + sum(weights["transitions"][pair] for pair in itertools.pairwise(path))
        + weights["end"][path[-1]]
        for path in paths
    ]
    return dict(zip(paths, totals - logsumexp(totals), strict=True))


@pytest.mark.parametrize("spread", [1.0, 2000.0])
def test_loss_path_and_marginals_match_brute_force(spread):
    weights, scores, tags = problem(spread)
    crf, loss = crf_with(weights), 0
    paths, marginals = np.zeros((4, 4), int), np.zeros((4, 4, TAGS))
    for row, length in enumerate(LENGTHS):
        if length:
            logs = log_probabilities(weights, scores[row, :length])
            loss -= logs[tuple(tags[row, :length])] / sum(LENGTHS)
            paths[row, :length] = max(logs, key=logs.get)
            for path, log in logs.items():
                marginals[row, range(length), path] += np.exp(log)
    assert crf.loss(scores, tags, LENGTHS)[0] == pytest.approx(loss)
    np.testing.assert_array_equal(crf.decode(scores, LENGTHS), paths)
    np.testing.assert_allclose(crf.marginals(scores, LENGTHS), marginals, atol=1e-9)


@pytest.mark.parametrize("spread", [1.0, 2000.0])
def test_gradients_match_finite_differences(spread):
    weights, scores, tags = problem(spread)

    def loss(scores, **weights):
        return crf_with(weights).loss(scores, tags, LENGTHS, sample_weight=[1, 3, 1, 0.5])

    point, (_, dscores, grads) = {"scores": scores, **weights}, loss(scores, **weights)
    for name, gradient in {"scores": dscores, **grads}.items():
        step = 1e-6 * spread * np.random.default_rng(1).standard_normal(gradient.shape)
        up, down = (loss(**point | {name: point[name] + sign * step})[0] for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=1e-6)


def test_a_weight_of_two_counts_a_sequence_twice():
    weights, scores, tags = problem()
    crf, rows = crf_with(weights), [0, 0, 1, 2, 3]
    weighted = crf.loss(scores, tags, LENGTHS, sample_weight=[2, 1, 1, 1])[0]
    assert weighted == pytest.approx(crf.loss(scores[rows], tags[rows], np.take(LENGTHS, rows))[0])


def test_minus_infinity_forbids_a_transition():
    weights, scores, _ = problem()
    weights["transitions"][:, 0] = -np.inf
    scores[..., 0] += 50
    assert crf_with(weights).decode(scores, LENGTHS)[0, 1:].all()
    marginals = crf_with(weights).marginals(scores, LENGTHS)[0]
    assert not marginals[1:, 0].any()
    np.testing.assert_allclose(marginals.sum(axis=1), 1)


def test_bad_arguments_are_named():
    crf, scores = lf.CRF(TAGS), np.zeros((1, 2, TAGS))
    with pytest.raises(ValueError, match="tags must be from 0 to 2, got 3"):
        crf.loss(scores, [[0, 3]])
    with pytest.raises(ValueError, match=r"scores must have shape \(batch, time, 3\)"):
        crf.decode(scores[..., :2])
    with pytest.raises(ValueError, match="NaN in sequence 0, step 0"):
        crf.decode(scores * np.nan)


@pytest.mark.parametrize("spread", [1.0, 500.0])
def test_many_tags_match_the_recursions_in_logarithms(spread):
    rng = np.random.default_rng(0)
    transitions, scores = (spread * rng.standard_normal(shape) for shape in [(21, 21), (9, 21)])
    ends = dict.fromkeys(["start", "end"], np.zeros(21))
    crf = lf.CRF(21, dtype="float64", parameters={"transitions": transitions, **ends})

    def through_each_tag(reduce):
        ahead, behind = [scores[0]], [np.zeros(21)]
        for step in range(1, 9):
            ahead.append(reduce(ahead[-1][:, None] + transitions, axis=0) + scores[step])
            behind.append(reduce(transitions + scores[-step] + behind[-1], axis=1))
        return np.add(ahead, behind[::-1])

    sums = through_each_tag(logsumexp)
    np.testing.assert_allclose(
        crf.marginals([scores])[0], np.exp(sums - logsumexp(sums[0])), atol=1e-9
    )
    np.testing.assert_array_equal(crf.decode([scores])[0], through_each_tag(np.max).argmax(1))


@pytest.mark.parametrize("count", [2, 7, 21])
def test_steps_in_logarithms_among_rescaled_ones_are_exact(count):
    """Huge scores and bans at a few steps make the kernel change between its two ways."""
    rng, steps = np.random.default_rng(count), 300
    transitions, scores = rng.standard_normal((count, count)), rng.standard_normal((steps, count))
    transitions[1:, 0], transitions[0, 1:] = -np.inf, -600
    scores[rng.integers(steps, size=30), 0] += rng.choice([-900, -450, 450, 900], 30)
    ends = dict.fromkeys(["start", "end"], np.zeros(count))
    crf = lf.CRF(count, dtype="float64", parameters={"transitions": transitions, **ends})
    ahead, behind = [scores[0]], [np.zeros(count)]
    for step in range(1, steps):
        ahead.append(np.logaddexp.reduce(ahead[-1][:, None] + transitions) + scores[step])
        behind.append(np.logaddexp.reduce(transitions + scores[-step] + behind[-1], axis=1))
    ahead, behind, log_z = np.array(ahead), np.array(behind[::-1]), logsumexp(ahead[-1])
    pairs = np.exp(ahead[:-1, :, None] + transitions + (scores + behind)[1:, None] - log_z).sum(0)
    pairs[1, 1] -= steps - 1
    loss, _, grads = crf.loss([scores], np.ones((1, steps), int))
    true_score = scores[:, 1].sum() + (steps - 1) * transitions[1, 1]
    assert loss == pytest.approx((log_z - true_score) / steps, rel=1e-12)
    np.testing.assert_allclose(grads["transitions"], pairs / steps, atol=1e-9)
    marginals = np.exp(ahead + behind - log_z)
    np.testing.assert_allclose(crf.marginals([scores])[0], marginals, atol=1e-9)


@pytest.mark.parametrize("spread", [1, 30, 300])
def test_float32_stays_near_float64_over_a_long_sequence(spread):
    rng, banned = np.random.default_rng(0), lf.CRF.bio_bans(["O", "B-A", "I-A", "B-B", "I-B"])
    shapes = {"transitions": (5, 5), "start": 5, "end": 5}
    weights = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    scores = spread * rng.standard_normal((1, 20_000, 5), "f")
    narrow, wide = (lf.CRF(5, banned=banned, dtype=own, parameters=weights) for own in "fd")
    tags = wide.decode(scores)
    np.testing.assert_array_equal(narrow.decode(scores), tags)
    np.testing.assert_allclose(narrow.marginals(scores), wide.marginals(scores), atol=5e-5)
    (loss, _, grads), (exact, _, expected) = narrow.loss(scores, tags), wide.loss(scores, tags)
    assert loss == pytest.approx(exact, abs=1e-6)
    for name, own in grads.items():
        np.testing.assert_allclose(own, expected[name], atol=1e-5)


def test_threads_and_float32_give_the_same_results():
    weights, scores, tags = problem()

    def results(crf, scores):
        loss, dscores, grads = crf.loss(scores, tags, LENGTHS, sample_weight=[1, 0, 2, 3])
        decoded = crf.decode(scores, LENGTHS), crf.marginals(scores, LENGTHS)
        return [loss, dscores, *grads.values(), *decoded]

    expected = results(crf_with(weights), scores)
    time_major = np.ascontiguousarray(scores.swapaxes(0, 1), np.float32).swapaxes(0, 1)
    with engine(threads=2, split="rows"):
        found = results(lf.CRF(TAGS, parameters=weights), time_major)
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-6)


def test_a_sequence_without_a_path_is_refused_and_an_empty_batch_is_not():
    crf, scores = lf.CRF(2, banned=[(0, 0), (0, 1), (1, 0), (1, 1)]), np.zeros((2, 3, 2))
    for method in (crf.decode, crf.marginals):
        with pytest.raises(ValueError, match="sequence 1 has no allowed path: every path of 2"):
            method(scores, [1, 2])
        assert method(scores[:0]).shape[:2] == (0, 3) and method(scores[:, :0]).shape[:2] == (2, 0)
    assert crf.loss(scores, np.zeros((2, 3), int), [0, 0])[0] == 0


def test_listed_bans_are_weights_of_minus_infinity_that_outlive_a_reload(tmp_path):
    weights, scores, _ = problem()
    crf = lf.CRF(TAGS, banned=[(0, 1), [2, 2], (None, 2), (np.int64(1), None)], dtype="float64")
    crf.load_parameters(weights)
    lf.save(crf, tmp_path / "crf")
    crf = lf.load(tmp_path / "crf")
    weights["transitions"][[0, 2], [1, 2]] = weights["start"][2] = weights["end"][1] = -np.inf
    tags = crf.decode(scores, LENGTHS)
    for method, given in [("decode", ()), ("marginals", ()), ("loss", (tags,))]:
        found, expected = (
            getattr(own, method)(scores, *given, LENGTHS) for own in (crf, crf_with(weights))
        )
        np.testing.assert_equal(found, expected)
    with pytest.raises(ValueError, match="bans tag 1 at step 1 of sequence 0"):
        crf.loss(scores[:1], [[0, 1, 0, 0]])


@pytest.mark.parametrize(
    "banned", [[0, 1], [(0, 3)], [(0, 1, 2)], [(None, None)], "bio", [("O", "I")]]
)
def test_wrong_bans_are_refused(banned):
    with pytest.raises((TypeError, ValueError), match="banned"):
        lf.CRF(TAGS, banned=banned)


@pytest.mark.parametrize(
    ("tags", "grammar"),
    [
        (["I-A", "O", "B-A", "B_b", "i_b", "<pad>"], "(1|5|20*|34*)*"),
        (["O", "B", "I"], "(0|12*)*"),
        (["O", "B-A", "I-A", "E-A", "S-A", "U-B"], "(0|12*3|4|5)*"),
    ],
)
def test_bio_bans_leave_just_the_paths_of_whole_spans(tags, grammar):
    banned = set(lf.CRF.bio_bans(tags))
    for path in itertools.product(range(len(tags)), repeat=3):
        is_allowed = banned.isdisjoint(itertools.pairwise([None, *path, None]))
        assert is_allowed == bool(re.fullmatch(grammar, "".join(map(str, path)))), path
    with pytest.raises(ValueError, match='with a "B" tag'):
        lf.CRF.bio_bans(["NOUN", "IN"])


def test_a_tagger_with_bio_bans_trains_and_never_breaks_a_span(tmp_path):
    pytest.importorskip("sklearn")
    from lstmfast.estimators import LSTMTagger

    X, y = [["in", "New", "York"], ["New", "York"]], [["O", "B-LOC", "I-LOC"], ["B-LOC", "I-LOC"]]
    tagger = LSTMTagger(crf="bio", random_state=0).fit(X, y)
    lf.save(tagger, tmp_path / "tagger")
    whole, broken = lf.load(tmp_path / "tagger").predict([X[0], ["York", "in", "York"]])
    assert whole.tolist() == y[0]
    assert not {("O", "I-LOC")} & set(itertools.pairwise(["O", *broken]))
    assert all(np.isfinite(weight).all() for weight in tagger.model_.parameters().values())


def test_a_weight_for_each_step_is_refused():
    with pytest.raises(ValueError, match="one weight for each sample"):
        lf.CRF(2).loss(np.zeros((1, 3, 2)), [[0, 1, 0]], sample_weight=np.ones((1, 3)))


def test_a_score_of_infinity_is_not_decoded_and_minus_infinity_forces_a_tag():
    crf, scores = lf.CRF(3), np.zeros((2, 4, 3))
    scores[1, 1:3, 1] = np.inf
    with pytest.raises(ValueError, match="got inf in sequence 1, step 1: to force a tag"):
        crf.decode(scores)
    assert not crf.decode(scores, [4, 1]).any()
    scores[1, 1:3] = -np.inf, 0, -np.inf
    assert crf.decode(scores)[1].tolist() == [0, 1, 1, 0]


def test_the_loss_refuses_a_step_whose_scores_rule_out_every_tag():
    crf, scores, tags = lf.CRF(3), np.zeros((2, 4, 3)), np.zeros((2, 4), int)
    scores[1, 2] = -np.inf
    with pytest.raises(ValueError, match="sequence 1 has no allowed path"):
        crf.loss(scores, tags)
    for options in ({"lengths": [4, 2]}, {"sample_weight": [1, 0]}):
        assert crf.loss(scores, tags, **options)[0] == pytest.approx(np.log(3))
