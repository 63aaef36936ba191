"""A layer's settings: they cannot change, and one that would do nothing is refused."""

import copy
import inspect
import pickle

import pytest
from support import assert_same

import lstmfast as lf
from lstmfast.storage import read_file, write_file

FRAME = (2, 2, 1)
LAYERS = [
    lf.LSTM(3, 4), lf.GRU(3, 4), lf.RNN(3, 4), lf.ConvLSTM(FRAME, 2), lf.Conv2D(FRAME, 2),
    lf.Dense(3, 4), lf.TiedDense(3, 4), lf.Embedding(5, 3), lf.WordDropoutEmbedding(5, 3),
    lf.Activation("relu"), lf.Softmax(), lf.Dropout(0.5), lf.Masking(), lf.Flip(), lf.Merge(2),
    lf.MeanPool(), lf.MaxPool(), lf.LastPool(), lf.JoinedPool(3), lf.AttentionPool(3), lf.CRF(3),
    lf.SpatialPool(FRAME), lf.Flatten(FRAME), lf.Sequential(lf.GRU(3, 4), lf.MeanPool()),
    lf.Seq2Seq(lf.GRU(3, 4), lf.GRU(2, 4), 5), lf.Graph(x := lf.Input((None, 3)), lf.GRU(3, 4)(x)),
    lf.Conv1D(3, 4, 2), lf.MaxPool1D(), lf.Pad1D(1), lf.Repeat(), lf.Reshape((2, 3)),
    lf.LayerNorm(3), lf.BatchNorm(3),
]  # fmt: skip


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_every_setting_is_read_only(layer):
    for own in (layer, copy.copy(layer), pickle.loads(pickle.dumps(layer))):
        public = [name for name in dir(own) if not name.startswith("_")]
        names = [name for name in public if not inspect.isroutine(getattr(own, name))]
        for name in [*names, *own.config()]:
            with pytest.raises(AttributeError, match=f"{name} is read-only.*load_parameters"):
                setattr(own, name, False)
            with pytest.raises(AttributeError, match=f"{name} is read-only"):
                delattr(own, name)
        assert repr(own) == repr(layer)


def test_a_subclass_and_its_user_may_keep_attributes_of_their_own():
    class Counting(lf.Dense):
        def __init__(self):
            super().__init__(3, 4)
            self.calls = 0

    layer = Counting()
    layer.calls += 1
    layer.name = "head"
    assert (layer.calls, layer.name) == (1, "head")
    with pytest.raises(AttributeError, match="build a new Counting"):
        layer.batch_first = False


@pytest.mark.parametrize(
    ("kind", "inputs"), [(lf.LSTM, 3), (lf.GRU, 3), (lf.RNN, 3), (lf.ConvLSTM, FRAME)]
)
def test_dropout_on_one_layer_is_refused_with_the_ways_out(kind, inputs):
    with pytest.raises(ValueError, match=r"num_layers=1, got 0.5.*Dropout.*recurrent_dropout"):
        kind(inputs, 4, dropout=0.5)
    assert kind(inputs, 4, 2, dropout=0.5).config()["dropout"] == 0.5


def test_a_file_with_dropout_on_one_layer_opens(tmp_path):
    model, path = lf.Sequential(lf.GRU(3, 4), lf.GRU(4, 4, 2, dropout=0.25)), tmp_path / "model"
    lf.save(model, path)
    description, weights = read_file(path, "model")
    description["layers"][0]["config"]["dropout"] = 0.5
    write_file(path, "model", description, weights)
    loaded = lf.load(path)
    assert repr(loaded) == repr(model)
    assert_same(loaded.parameters(), model.parameters())
