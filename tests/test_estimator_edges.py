"""Tables and options that could be misread, and files with damaged fitted attributes."""

import numpy as np
import pytest
from support import assert_close, generator

import lstmfast as lf
from lstmfast.estimators import LSTMForecaster, LSTMRegressor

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


def test_months_that_start_again_are_not_sorted():
    rows = table(10, 6).assign(month=np.tile([10, 11, 12, 1, 2, 3], 10))
    with pytest.raises(ValueError, match="'month' of X falls back once"):
        LSTMRegressor(**QUICK).fit(rows, np.arange(60.0))
    with pytest.raises(ValueError, match="'month' of y falls back once"):
        LSTMForecaster(2).fit(pd.DataFrame({"month": np.r_[7:13, 1:7], "y": np.arange(12.0)}))


@pytest.mark.parametrize("ids", [["a", "b", "c"], [7, 8, 9]])
def test_a_column_of_totals_is_not_the_id_of_rows_with_dates_across(ids):
    months = pd.date_range("2020", periods=24, freq="MS").strftime("%Y-%m")
    wide = pd.DataFrame(5 + generator().random((3, 24)), pd.Index(ids, name="item"), months)
    wide["Total"] = wide.sum(axis=1)
    assert LSTMForecaster(2).fit(wide).predict().index.tolist() == ids
    assert LSTMForecaster(2).fit(wide.reset_index()).predict()["item"].tolist() == ids


def monthly():
    return pd.Series(10 + generator().random(60), pd.date_range("2000", periods=60, freq="MS"))


def test_a_forecaster_does_not_score_steps_of_another_size():
    y = monthly()
    forecaster = LSTMForecaster(3).fit(y[:40])
    assert all(-1 < forecaster.score(later) < 0 for later in (y[40:], y[40:41], y[41:], y[45:]))
    with pytest.raises(ValueError, match="must have the steps of the training data"):
        forecaster.score(y[40::2])


def test_a_forecaster_takes_one_quantile_and_says_why_it_does_not_export():
    forecaster = LSTMForecaster(3, quantiles=0.8).fit(monthly())
    assert list(forecaster.predict_quantiles()) == [0.8]
    with pytest.raises(TypeError, match="features are computed outside its network"):
        lf.to_onnx(forecaster)


def test_a_small_file_cannot_claim_a_huge_window_for_the_regression(tmp_path):
    forecaster = LSTMForecaster(3, network_weight=0.5).fit(monthly())
    dense, _, season = forecaster.regressions_[1]
    forecaster.window_, forecaster.regressions_ = 10**12, (None, (dense, 10**12, season))
    lf.save(forecaster, tmp_path / "model")
    with pytest.raises(ValueError, match="the regression's window"):
        lf.load(tmp_path / "model")


def test_a_file_with_too_few_fill_values_is_refused(tmp_path):
    X = generator().normal(size=(9, 5, 3))
    model = LSTMRegressor(epochs=1).fit(X, X[:, 0, 0])
    model.fill_values_ = model.fill_values_[:1]
    lf.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="fill_values_"):
        lf.load(tmp_path / "model")
