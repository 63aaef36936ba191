"""An embedding whose updates touch only the rows in use."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lstmfast as lf

F64 = {"dtype": "float64"}
X, LENGTHS = np.array([[3, 1, 3, 7], [5, 3, 99, -1]]), [4, 2]


def network(sparse, embedding=lf.Embedding, tied=False):
    head = lf.TiedDense(3, 9, **F64) if tied else lf.Dense(3, 9, seed=2, **F64)
    return lf.Sequential(
        embedding(9, 3, sparse=sparse, seed=0, **F64), lf.GRU(3, 3, seed=1, **F64), head
    )


def gradients(model, x=X, lengths=LENGTHS, **options):
    y, _, backward = model.forward(x, None, lengths, 0, **options)
    return backward(np.cos(y))[2]


@pytest.mark.parametrize("checkpoint", [False, 2])
@pytest.mark.parametrize("kind", [{}, {"tied": True}, {"embedding": lf.WordDropoutEmbedding}])
def test_the_gradient_is_the_dense_one(kind, checkpoint):
    sparse, dense = (gradients(network(s, **kind), checkpoint=checkpoint) for s in (True, False))
    assert_allclose(sparse["0.weight"], dense["0.weight"], atol=1e-14)
    if not kind:
        assert sparse["0.weight"].rows.tolist() == [1, 3, 5, 7]


def test_plain_descent_gives_the_dense_weights():
    rng, models = np.random.default_rng(0), [network(True), network(False)]
    x, weights = rng.integers(9, size=(12, 2)), rng.random(12)
    for model in models:
        lf.fit(
            model, x, x, loss="cross_entropy", optimizer=lf.SGD(model, 0.5, clip_norm=0.3), seed=0,
            epochs=2, batch_size=2, sample_weight=weights, progress=False,
        )  # fmt: skip
    for name, array in models[0].parameters().items():
        assert_allclose(array, models[1].parameters()[name], atol=1e-12)


@pytest.mark.parametrize("form", [lambda gradient: gradient, np.asarray], ids=["rows", "dense"])
def test_adam_moves_and_decays_only_the_rows_in_use(form):
    layer, rng = lf.Embedding(9, 3, sparse=True, seed=0, **F64), np.random.default_rng(0)
    optimizer = lf.Adam(layer, 0.1, weight_decay=0.5, decoupled=True)
    table, (mean, square) = layer.parameters()["weight"].copy(), np.zeros((2, 9, 3))
    for step in range(1, 9):
        rows = rng.choice(9, step % 4, replace=False)
        gradient = gradients(layer, rows[None], None)["weight"]
        optimizer.step({"weight": form(gradient)})
        slope = np.cos(table[rows])
        mean[rows] += 0.1 * (slope - mean[rows])
        square[rows] += 0.001 * (slope**2 - square[rows])
        size = np.sqrt(square[rows] / (1 - 0.999**step)) + 1e-8
        table[rows] = 0.95 * table[rows] - 0.1 * mean[rows] / (1 - 0.9**step) / size
        assert_allclose(layer.parameters()["weight"], table, atol=1e-12)


def test_tables_that_are_held_or_loaded_survive_later_updates():
    layer = lf.Embedding(9, 3, sparse=True, seed=0)
    optimizer, held, expected = lf.SGD(layer, 1.0), [], layer.parameters()["weight"].copy()
    for step in range(20):
        optimizer.step(layer.forward([step % 9])[2](np.ones((1, 3)))[2])
        expected[step % 9] -= 1
        assert_array_equal(layer.parameters()["weight"], expected)
        if step % 5 == 0:
            held.append((layer.parameters()["weight"][1:].T, expected[1:].T.copy()))
        if step == 13:
            layer.load_parameters({"weight": (expected := expected * 2)})
    for view, values in held:
        assert_array_equal(view, values)


def test_an_update_allocates_nothing_of_the_tables_size():
    layer = lf.Embedding(50_000, 16, sparse=True, seed=0)
    optimizer = lf.Adam(layer)
    for step in range(6):
        if step == 3:
            tracemalloc.start()
        optimizer.step(gradients(layer))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_and_a_file_go_on_alike(clone, tmp_path):
    optimizer = lf.Adam(network(True))
    for _ in range(3):
        optimizer.step(gradients(optimizer.model))
    twin = clone(optimizer)
    for each in (optimizer, twin) * 3:
        each.step(gradients(each.model))
    lf.save(twin.model, tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert loaded[0].sparse
    assert_array_equal(loaded.parameters()["0.weight"], optimizer.model.parameters()["0.weight"])
