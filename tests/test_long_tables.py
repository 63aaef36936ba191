"""The classifier, the regressor and the tagger on tables with a row for each step."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_val_score

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger, rowwise

SMALL = {"hidden_size": 8, "epochs": 10, "learning_rate": 0.03, "random_state": 0}
KEYS = {"id_column": "unit", "time_column": "cycle"}


def table(count=40, seed=0, steps=(8, 20)):
    """Units whose wear is their last two loads, and more if they are of the second kind."""
    rng, parts = np.random.default_rng(seed), []
    for unit in range(1, count + 1):
        load = pd.Series(rng.normal(size=rng.integers(*steps)))
        kind = rng.choice(["old", "new"])
        wear = load + load.shift(fill_value=0) + 2 * (kind == "old")
        columns = {"unit": unit, "cycle": load.index + 1, "load": load, "kind": kind, "wear": wear}
        parts.append(pd.DataFrame(columns))
    rows = pd.concat(parts, ignore_index=True)
    return rows.drop(columns="wear"), rows["wear"]


X, WEAR = table()
NEW, NEW_WEAR = table(seed=1)
EACH = WEAR.groupby(X.unit).mean()
SHUFFLE = np.random.default_rng(0).permutation(len(X))


def regressor(**options):
    return LSTMRegressor(**SMALL | KEYS | options)


def to_arrow(frame):
    return pytest.importorskip("pyarrow").table(frame.to_dict("list"))


def to_polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


@pytest.fixture(scope="module")
def by_row():
    return regressor(batch_size=8).fit(X, WEAR)


@pytest.fixture(scope="module")
def by_series():
    return regressor().fit(X, EACH)


def test_a_value_for_each_series_gives_the_model_of_a_list_of_arrays(by_series):
    arrays = [np.c_[g.load, g.kind == "new", g.kind == "old"] for _, g in X.groupby("unit")]
    expected = LSTMRegressor(**SMALL).fit(arrays, EACH).predict(arrays)
    assert by_series.columns_ == {"load": None, "kind": ["new", "old"]}
    assert_array_equal(by_series.predict(X), expected)
    assert_array_equal(by_series.predict(arrays), expected)


@pytest.mark.parametrize("convert", [pd.DataFrame, to_polars, to_arrow])
def test_any_library_and_any_order_give_the_same_model(by_row, by_series, convert):
    mixed = convert(X.iloc[SHUFFLE])
    model = regressor(batch_size=8).fit(mixed, WEAR.to_numpy()[SHUFFLE])
    assert_array_equal(model.predict(mixed), by_row.predict(X)[SHUFFLE])
    for y in (EACH[::-1], EACH.to_dict(), convert(EACH[::-1].reset_index())):
        model = regressor().fit(mixed, y)
        assert_array_equal(model.predict(mixed), by_series.predict(X))
        assert model.score(mixed, y) == by_series.score(X, EACH.to_numpy())


def test_an_index_of_ids_and_times_needs_no_options(by_row):
    indexed = X.set_index(["unit", "cycle"])
    y = WEAR.set_axis(indexed.index).iloc[SHUFFLE]
    model = LSTMRegressor(**SMALL, batch_size=8).fit(indexed, y)
    assert_array_equal(model.predict(indexed[["kind", "load"]]), by_row.predict(X))
    assert by_row.score(X, y) == by_row.score(X, WEAR)


def test_rows_are_predicted_well_on_new_series():
    model = regressor(batch_size=4, epochs=25)
    assert model.fit(X, WEAR).score(NEW, NEW_WEAR) > 0.9
    assert cross_val_score(model, X, WEAR, groups=X.unit, cv=GroupKFold(2)).min() > 0.8


@pytest.mark.parametrize(
    ("kind", "y", "method"),
    [
        (LSTMRegressor, np.c_[WEAR, -WEAR], "predict"),
        (LSTMClassifier, WEAR > 1, "predict_proba"),
        (LSTMClassifier, np.c_[WEAR > 1, X.load > 0], "predict_proba"),
        (LSTMTagger, np.where(WEAR > 1, "worn", "fine").tolist(), "predict_proba"),
    ],
)
def test_a_row_is_predicted_from_it_and_earlier_ones_only(kind, y, method, tmp_path):
    holed = X.assign(load=X.load.mask(SHUFFLE % 50 == 0))
    lf.save(kind(**SMALL | KEYS, batch_size=4).fit(holed, y), tmp_path / "model")
    model, early = lf.load(tmp_path / "model"), (X.cycle <= 5).to_numpy()
    assert model.score(holed, y) > 0.7 and model.validation_loss_curve_
    for answer in (getattr(model, method), model.transform):
        assert_allclose(answer(holed[early]), answer(holed)[early], atol=1e-5)


def test_one_long_series_is_learnt_in_stretches_and_scored_on_its_end():
    rows, wear = (part[:3000] for part in table(1, steps=(3000, 3001)))
    rows = rows.drop(columns="unit")
    wear = wear.mask(wear.index % 7 == 0)
    model = LSTMRegressor(**SMALL | {"epochs": 40}, time_column="cycle").fit(rows, wear)
    errors = (model.predict(rows) - wear).dropna()
    held_out = errors[-int(np.ceil(0.15 * len(errors))) :] / model.target_scale_[0]
    assert min(model.validation_loss_curve_) == pytest.approx((held_out**2).mean(), rel=1e-3)
    assert model.score(rows, wear) > 0.9


def test_an_epoch_of_stretches_scores_each_row_once():
    steps = np.arange(2100.0)
    x = rowwise.Sequences(steps[:, None], np.array([1500, 20, 580]))
    stretches = rowwise.Stretches(rowwise.Examples(x, steps, np.ones(2100)))
    batches = list(stretches.draw(3, np.random.default_rng(0)))
    assert_array_equal(np.sort(np.concatenate([b.y[b.sample_weight > 0] for b in batches])), steps)
    assert max(batch.x.shape[1] for batch in batches) <= rowwise.WHOLE


def test_noise_is_added_only_where_the_target_cannot_depend_on_it():
    x = np.random.default_rng(0).normal(size=(9000, 2))

    def jitter(y):
        series = rowwise.Sequences(x, np.array([4500, 4500]))
        return rowwise.jitter(rowwise.Examples(series, y[:, None], np.ones(9000)))

    assert_allclose(jitter(np.arange(9000.0) % 4500), 0.7, atol=0.05)
    assert_array_equal(jitter(x[:, 0]), 0)
    for total in (x[:, 0].cumsum(), (np.abs(x[:, 0]) > 2).cumsum()):
        assert_allclose(jitter(total), [0, 0.7], atol=0.05)


def test_held_out_rows_are_whole_series_or_groups():
    for groups in (None, X.unit % 4, pd.Series(EACH.index % 4, EACH.index)):
        model = regressor(epochs=1, validation_fraction=0.25).fit(X, WEAR, groups=groups)
        sums = WEAR.groupby(X.unit % 4).agg(["sum", "count"])
        without_one = (sums["sum"].sum() - sums["sum"]) / (len(X) - sums["count"])
        assert np.isclose(without_one, model.target_mean_).any() == (groups is not None)


def test_rows_without_weight_are_only_history():
    late = (X.cycle > 6).to_numpy()
    a, b = (regressor().fit(X, WEAR.mask(late, wrong), 1.0 * ~late) for wrong in (0, 50))
    assert_array_equal(a.predict(X), b.predict(X))


def test_a_new_category_and_another_order_of_series_are_pointed_out(by_series):
    with pytest.warns(UserWarning, match="category 'odd' in column 'kind'"):
        by_series.predict(X.assign(kind="odd"))
    with pytest.warns(UserWarning, match="order of the sorted ids"):
        assert_array_equal(by_series.predict(X[::-1]), by_series.predict(X))


def test_embeddings_as_a_frame_have_the_ids():
    found = regressor(epochs=1).set_output(transform="pandas").fit_transform(X, EACH)
    assert found.index.equals(EACH.index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(X[::-1], EACH.to_numpy()), "ids are not sorted"),
        (lambda m: m.fit(X, EACH[1:]), "no value for the series 1"),
        (lambda m: m.fit(X, WEAR[1:]), r"each of the 40 series or each of the \d+ rows"),
        (lambda m: m.fit(X.iloc[SHUFFLE], WEAR), "index of X in another order"),
        (lambda m: m.fit(X.assign(wear=WEAR), WEAR), "'wear', which is also y"),
        (lambda m: m.fit(X.assign(cycle=1), WEAR), "series 1 of X has duplicate times"),
        (lambda m: m.fit(X.assign(load=X.load / (X.unit != 3)), WEAR), "series 3.*'load'.*inf"),
        (lambda m: m.fit(X, EACH, groups=X.cycle), "groups must be constant in each series"),
        (lambda m: m.fit(X, WEAR).predict(X.drop(columns="load")), r"lacks the columns \['load'\]"),
        (lambda m: m.fit(X, WEAR, validation_data=(X, EACH)), "validation_data, y must have"),
        (lambda m: m.fit(X.to_numpy(), WEAR), "X must be a pandas, polars or Arrow frame"),
        (lambda m: LSTMTagger(**KEYS, crf=True).fit(X, WEAR > 0), "from later ones too"),
        (lambda m: LSTMRegressor().fit(X, WEAR), "text in column 'kind'.*id_column"),
        (
            lambda m: LSTMRegressor().fit(to_polars(X.drop(columns="kind")), WEAR),
            "long table, with ids in 'unit' and times in 'cycle'",
        ),
    ],
)  # fmt: skip
def test_what_could_be_misread_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(regressor(epochs=1))
