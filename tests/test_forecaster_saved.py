"""Forecasters that lstmfast 0.1.0 saved. expected.json has what that version forecast with them."""

import json
from pathlib import Path

import numpy as np
import pytest

import lstmfast as lf

SAVED = Path(__file__).parent / "saved/forecasters_0.1.0"
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def lines(forecaster, history):
    future = np.arange(60, 66) % 5 == 0 if forecaster.future_columns else None
    found = forecaster.predict(history, future=future)
    found = [found, *forecaster.predict_interval(history, future=future)]
    return [line["sales"] for line in found] if forecaster.id_column else found


@pytest.mark.parametrize("name", EXPECTED)
def test_it_forecasts_as_before_also_when_saved_again(name, tmp_path):
    expected, first = EXPECTED[name], lf.load(SAVED / f"{name}.safetensors")
    lf.save(first, tmp_path / "again")
    for forecaster in (first, lf.load(tmp_path / "again")):
        np.testing.assert_allclose(lines(forecaster, None), expected["own"], atol=2e-5)
        if history := expected["history"]:
            history = np.array(history) if name == "joint" else history
            np.testing.assert_allclose(lines(forecaster, history), expected["other"], atol=2e-5)


def test_its_horizon_may_shrink_but_grows_only_with_a_new_fit():
    forecaster = lf.load(SAVED / "defaults.safetensors")
    whole = forecaster.predict()
    np.testing.assert_array_equal(forecaster.set_params(horizon=2).predict(), whole[:2])
    with pytest.raises(ValueError, match="horizon of 6; fit it again"):
        forecaster.set_params(horizon=9).predict()
    assert forecaster.fit(np.arange(40.0)).predict().shape == (9,)
    assert not forecaster.fine_tuned_
