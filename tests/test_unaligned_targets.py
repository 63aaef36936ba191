"""Targets that are sequences of their own lengths, as `fit` and `evaluate` hand them to a loss."""

import numpy as np
import pytest

import lstmfast as lf

TARGETS = [[1, 2, 3], [], [4], [5, 6]]
PADDED = np.array([[1, 2, 3, 9], [9, 9, 9, 9], [4, 9, 9, 9], [5, 6, 9, 9]])


def mean_total(outputs, targets, lengths=None, target_lengths=None, sample_weight=None, **_):
    assert targets.shape[1] == target_lengths.max()
    totals = [row[:length].sum() for row, length in zip(targets, target_lengths, strict=True)]
    return np.average(totals, weights=sample_weight), np.zeros_like(outputs)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("given", [{"y": TARGETS}, {"y": PADDED, "target_lengths": [3, 0, 1, 2]}])
def test_each_sequence_counts_once_whatever_the_batches(batch_first, given):
    model = lf.GRU(2, 3, batch_first=batch_first)
    data = {"x": [np.ones((steps, 2)) for steps in (5, 2, 7, 3)], **given}
    for size in (1, 3):
        options = {"loss": mean_total, "batch_size": size, "truncate": 2}
        assert lf.evaluate(model, **data, **options) == pytest.approx(21 / 4)
        weighted = lf.evaluate(model, **data, **options, sample_weight=[1, 0, 2, 5])
        assert weighted == pytest.approx(69 / 8)
    history = lf.fit(model, [data], loss=mean_total, validation_data=data, progress=False)
    assert history["loss"] == history["val_loss"] == [21 / 4]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": TARGETS[:3]}, "a sequence for each of the 4 samples"),
        ({"y": [1, 2, 3, 4]}, "a sequence for each of the 4 samples"),
        ({"y": TARGETS, "target_lengths": [3, 0, 1, 2]}, "target_lengths must be None"),
        ({"y": PADDED, "target_lengths": [5, 0, 1, 2]}, "target_lengths must be from 0 to 4"),
        ({"y": PADDED, "target_lengths": [1] * 4, "loss": "mse"}, "needs a loss that takes them"),
    ],
)
def test_targets_that_do_not_fit_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        lf.evaluate(lf.GRU(2, 3), np.ones((4, 5, 2)), **{"loss": mean_total} | given)
