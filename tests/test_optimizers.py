import copy
import itertools
import pickle
import sys

import numpy as np
import pytest
from support import engine

import lstmfast as lf

SETTINGS = [
    (lf.SGD, {}),
    (lf.SGD, {"momentum": 0.9, "weight_decay": 0.1, "clip_value": 0.5}),
    (lf.SGD, {"momentum": 0.8, "nesterov": True, "clip_norm": 2.0}),
    (lf.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    (lf.Adam, {"weight_decay": 0.1, "decoupled": True, "clip_norm": 50.0, "clip_value": 1.0}),
]


def make_model(dtype="float32"):
    return lf.Sequential(lf.GRU(3, 41, dtype=dtype, seed=0), lf.Dense(41, 1, dtype=dtype, seed=1))


def draw_grads(model, seed=0):
    rng = np.random.default_rng(seed)
    return {k: rng.standard_normal(v.shape).astype(v.dtype) for k, v in model.parameters().items()}


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()]).astype(float)


def textbook(kind, w, gradients, lr, options):
    option = {"weight_decay": 0, "momentum": 0, "betas": (0.9, 0.999), "eps": 1e-8} | options
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = g * min(1, option.get("clip_norm", np.inf) / (np.linalg.norm(g) + 1e-6))
        g = g.clip(-option.get("clip_value", np.inf), option.get("clip_value", np.inf))
        if option.get("decoupled"):
            w = w * (1 - lr * option["weight_decay"])
        else:
            g = g + option["weight_decay"] * w
        if kind is lf.SGD:
            m = option["momentum"] * m + g
            w = w - lr * (g + option["momentum"] * m if option.get("nesterov") else m)
        else:
            b1, b2 = option["betas"]
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            w = w - lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + option["eps"])
    return w


@pytest.mark.parametrize(("kind", "options"), SETTINGS)
def test_ten_steps_follow_the_textbook(kind, options, dtype, each_isa):
    model = make_model(dtype)
    start, grads = model.parameters(), [draw_grads(model, seed) for seed in range(10)]
    optimizer = kind(model, 0.01, **options)
    for step in grads:
        optimizer.step(step)
    # `start` must also have kept the old weights.
    expected = textbook(kind, flat(start), map(flat, grads), 0.01, options)
    tolerance = {"float32": 1e-6, "float64": 1e-14}[dtype]
    np.testing.assert_allclose(flat(model.parameters()), expected, rtol=0, atol=tolerance)
    assert optimizer.grad_norm == pytest.approx(np.linalg.norm(flat(grads[-1])))


def test_the_team_does_not_change_a_bit():
    def step():
        optimizer = lf.Adam(model := make_model(), clip_norm=1.0)
        optimizer.step(draw_grads(model))
        return model.parameters(), optimizer.grad_norm

    with engine():
        serial = step()
    with engine(threads=3, split="rows"):
        np.testing.assert_equal(step(), serial)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
@pytest.mark.parametrize("kind", [lf.Adam, lf.SGD])
def test_a_gradient_that_cannot_be_used_changes_nothing(kind, value):
    optimizer = kind(model := make_model(), clip_value=None if value == 1e30 else 1.0)
    optimizer.step(grads := draw_grads(model))
    before = model.parameters(), optimizer.state()
    grads["1.bias"][0] = value
    with pytest.raises(FloatingPointError, match=r"clip_norm" if value == 1e30 else r"1\.bias"):
        optimizer.step(grads)
    np.testing.assert_equal((model.parameters(), optimizer.state()), before)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 5e37), ("float64", 1e300)])
def test_a_huge_finite_gradient_is_clipped_like_any_other(dtype, size):
    model = make_model(dtype)
    before, grads = flat(model.parameters()), draw_grads(model)
    lf.SGD(model, 1.0, clip_norm=1.0).step({name: g * size for name, g in grads.items()})
    direction = flat(grads) / np.linalg.norm(flat(grads))
    np.testing.assert_allclose(before - flat(model.parameters()), direction, atol=1e-7)


def test_weights_without_a_gradient_stay_and_start_afresh_later():
    late, fresh = lf.Adam(make_model(), weight_decay=0.1), lf.Adam(make_model(), weight_decay=0.1)
    grads = draw_grads(late.model)
    late.step({"1.bias": grads["1.bias"]})
    for optimizer in (late, fresh):
        optimizer.step({"1.weight": grads["1.weight"].astype(">f8").tolist()})
    np.testing.assert_equal(*(o.model.parameters()["1.weight"] for o in (late, fresh)))
    np.testing.assert_equal(late.model[0].parameters(), make_model()[0].parameters())


def test_an_interrupt_at_any_call_leaves_a_whole_step_or_none():
    def outcome(moment):
        optimizer, moments = lf.Adam(make_model()), itertools.count()

        def interrupt(frame, event, _):
            if event in ("call", "return") and next(moments) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            optimizer.step(grads)
        except KeyboardInterrupt:
            return optimizer
        finally:
            sys.setprofile(None)

    grads, ends = draw_grads(make_model()), [lf.Adam(make_model()), lf.Adam(make_model())]
    ends[1].step(grads)
    seen = set()
    for optimizer in itertools.takewhile(bool, map(outcome, itertools.count())):
        end = ends[optimizer.steps]
        assert np.array_equal(flat(optimizer.model.parameters()), flat(end.model.parameters()))
        np.testing.assert_equal(optimizer.state(), end.state())
        seen.add(optimizer.steps)
    assert seen == {0, 1}


def restored(optimizer):
    fresh = type(optimizer)(copy.deepcopy(optimizer.model), **optimizer.config())
    fresh.load_state(optimizer.state())
    return fresh


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o)), restored]
)
@pytest.mark.parametrize(("kind", "options"), SETTINGS[::2])
def test_a_copy_carries_on_like_the_original(clone, kind, options):
    optimizer = kind(make_model(), lf.schedules.Exponential(0.1, 0.5), **options)
    optimizer.step(draw_grads(optimizer.model))
    twin = clone(optimizer)
    for each in (optimizer, twin):
        each.step(draw_grads(each.model, 1))
    assert twin.model is not optimizer.model and twin.current_lr == 0.025
    np.testing.assert_equal(twin.model.parameters(), optimizer.model.parameters())


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (lf.schedules.Step(1.0, 0.5, every=2), [1, 1, 0.5, 0.5, 0.25]),
        (lf.schedules.Exponential(1.0, 0.25, every=2), [1, 0.5, 0.25]),
        (lf.schedules.Cosine(1.0, 5, warmup=2, final_lr=0.2), [0.5, 1, 1, 0.8, 0.4, 0.2, 0.2]),
        (lambda step: step, [0, 1, 2]),
    ],
)
def test_a_schedule_sets_the_size_of_each_step(schedule, rates):
    model = lf.Dense(1, 1, bias=False, parameters={"weight": [[0]]})
    optimizer = lf.SGD(model, schedule)
    for total in np.cumsum(rates):
        optimizer.step({"weight": [[-1]]})
        assert model.parameters()["weight"].item() == pytest.approx(total)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: lf.SGD(model.parameters()), "model must be an lstmfast layer"),
        (lambda model: lf.SGD(lf.MeanPool()), "model must have weights"),
        (lambda model: lf.SGD(model, -1), "lr must be"),
        (lambda model: lf.SGD(model, nesterov=True), "nesterov needs a momentum"),
        (lambda model: lf.Adam(model, betas=(0.9, 1)), "betas must be"),
        (lambda model: lf.Adam(model, clip_norm=0), "clip_norm must be"),
        (lambda model: lf.Adam(model).step({"weight": 1}), r"grads must name .* got \['weight'\]"),
        (lambda model: lf.Adam(model).step({"1.bias": [1, 2]}), r"must have shape \(1,\)"),
        (lambda model: lf.Adam(model).step((None, None, {})), "grads must map names"),
        (lambda model: lf.Adam(model, lambda _: np.nan).step({"1.bias": [1]}), "lr at step 0"),
        (lambda model: lf.schedules.Cosine(1, 5, warmup=5), "warmup must be at most 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_model())
