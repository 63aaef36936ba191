"""A signal handler may reload or call a model between any two lines of the main thread."""

import copy
import itertools
import sys

import numpy as np
import pytest
from support import arrays

import lstmfast as lf

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(1, 2, 3)
TOKENS = np.array([[1, 4, 2]])


def regressor(seed):
    return lf.Sequential(lf.GRU(3, 4, seed=seed), lf.Dense(4, 2, seed=seed))


def language_model(seed):
    table = lf.Embedding(6, 4, std=3, seed=seed)
    return lf.Sequential(table, lf.RNN(4, 4, seed=seed), lf.TiedDense(4, 6))


def translator(seed):
    halves = lf.RNN(3, 4, seed=seed), lf.RNN(2, 4, seed=seed)
    return lf.Seq2Seq(*halves, num_tokens=5, attention=None, seed=seed)


def saved(model, folder):
    lf.save(model, folder / "model")
    return (folder / "model").read_bytes()


USES = {
    "small call": (regressor, lambda model, _: model(X)),
    "call with lengths": (regressor, lambda model, _: model(X, lengths=[2])),
    "forward": (regressor, lambda model, _: model.forward(X)[0]),
    "stream": (regressor, lambda model, _: model.stream().step(X[0, 0])),
    "parameters": (regressor, lambda model, _: model.parameters()),
    "copy": (regressor, lambda model, _: copy.deepcopy(model).parameters()),
    "shallow copy": (regressor, lambda model, _: copy.copy(model).parameters()),
    "save": (regressor, lambda model, folder: np.frombuffer(saved(model, folder), np.uint8)),
    "tied call": (language_model, lambda model, _: model(TOKENS)),
    "generate": (language_model, lambda model, _: lf.generate(model, TOKENS[0], 12, seed=0)),
    "Seq2Seq": (translator, lambda model, _: model(X, targets=TOKENS)[0]),
    "decode": (translator, lambda model, _: model.decode(X, max_length=2).scores),
}


def interrupted(work, handler, point):
    """What `work` gives with `handler` run at its nth line or return, and whether it has that many.

    Each place in the source counts twice at most, so a loop is tried in its first two turns.
    """
    seen = {}

    def hook(frame, event, _):
        if len(seen) > point or not frame.f_globals.get("__name__", "").startswith("lstmfast"):
            return None
        place = frame.f_code, frame.f_lasti, event
        if event != "call":
            seen[place, (place, False) in seen] = True
        if len(seen) > point:
            handler()
        return hook

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        return work(), len(seen) > point
    finally:
        sys.settrace(before)


def as_bytes(result):
    return [np.asarray(array).tobytes() for array in arrays(result).values()]


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("handler_uses_it_too", [False, True])
def test_a_reload_at_any_point_gives_old_or_new_weights_and_then_new(
    name, handler_uses_it_too, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda _: None)
    make, use = USES[name]
    model, weights = make(0), [make(seed).parameters() for seed in (0, 1)]
    old, new = (as_bytes(use(make(seed), tmp_path)) for seed in (0, 1))
    assert old != new
    (elsewhere := tmp_path / "handler").mkdir()

    def reload():
        model.load_parameters(weights[1])
        if handler_uses_it_too:
            assert as_bytes(use(model, elsewhere)) == new

    met = []
    for point in itertools.count():
        model.load_parameters(weights[0])
        during, has_reloaded = interrupted(lambda: use(model, tmp_path), reload, point)
        if not has_reloaded:
            break
        met.append(as_bytes(during))
        assert met[-1] in (old, new), f"mixed weights at point {point}"
        assert as_bytes(use(model, tmp_path)) == new, f"stale weights after point {point}"
    assert old in met
    assert new in met


@pytest.mark.parametrize("name", ["small call", "call with lengths", "stream", "parameters"])
def test_a_use_at_any_point_of_a_reload_gets_old_or_new_weights(name):
    make, use = USES[name]
    model, weights = make(0), [make(seed).parameters() for seed in (0, 1)]
    old, new = (as_bytes(use(make(seed), None)) for seed in (0, 1))
    met = []
    for point in itertools.count():
        model.load_parameters(weights[0])
        _, was_used = interrupted(
            lambda: model.load_parameters(weights[1]),
            lambda: met.append(as_bytes(use(model, None))),
            point,
        )
        assert as_bytes(use(model, None)) == new
        if not was_used:
            break
    assert set(map(tuple, met)) == {tuple(old), tuple(new)}
