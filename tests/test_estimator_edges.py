"""Long tables whose sizes or names could be misread, and damaged fitted attributes."""

import numpy as np
import pytest
from support import assert_close, generator

import lstmfast as lf
from lstmfast.estimators import LSTMRegressor

pd = pytest.importorskip("pandas")
QUICK = {"id_column": "id", "hidden_size": 4, "epochs": 1, "random_state": 0}


def table(series, steps):
    rows = pd.DataFrame({"id": np.arange(series).repeat(steps)})
    return rows.assign(load=generator().normal(size=len(rows)))


def test_a_model_of_rows_scores_a_table_with_one_row_of_each_series():
    rows = table(10, 6)
    model = LSTMRegressor(**QUICK).fit(rows, 2 * rows["load"].to_numpy())
    firsts = rows[::6][::-1]
    assert model.score(firsts, model.predict(firsts)) == 1


def test_targets_by_id_are_not_taken_for_those_of_as_many_rows():
    rows, by_id = table(4, 5), {key: float(key) for key in range(20)}
    model = LSTMRegressor(early_stopping=False, **QUICK).fit(rows, by_id)
    assert model.predict(rows).shape == (4,)
    assert model.target_mean_ == 1.5


def test_an_input_is_not_taken_for_the_time_of_a_shorter_table():
    rows = table(10, 20).assign(day=np.arange(200) % 7)
    model = LSTMRegressor(**QUICK).fit(rows, 2 * rows["load"].to_numpy())
    assert_close(model.predict(rows[:5]), model.predict(rows)[:5], 1e-5)


def test_a_file_with_too_few_fill_values_is_refused(tmp_path):
    X = generator().normal(size=(9, 5, 3))
    model = LSTMRegressor(epochs=1).fit(X, X[:, 0, 0])
    model.fill_values_ = model.fill_values_[:1]
    lf.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="fill_values_"):
        lf.load(tmp_path / "model")
