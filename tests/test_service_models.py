"""The example service takes each kind of model, or says at its start why not."""

import numpy as np
import pytest
from service_support import app_of, client_of, live, open_stream, post
from support import assert_close, generator
from websockets.exceptions import ConnectionClosedError

import lstmfast as lf

RNG = generator("served models")
LENGTHS = (4, 1, 3)


def assert_outputs(outputs, expected):
    assert_close(np.array(outputs, expected.dtype), expected, 2e-5)


def predict(client, sequences, **more):
    return post(client, "/predict", {"sequences": [x.tolist() for x in sequences], **more})


@pytest.mark.parametrize(
    ("model", "shape", "streams"),
    [
        (lf.ConvLSTM((4, 5, 2), 3, seed=0), (4, 5, 2), True),
        (lf.GRU(3, 4, batch_first=False, dtype="float64", seed=0), (3,), True),
        (lf.Dense(3, 2, seed=0), (3,), True),
        (lf.Sequential(lf.GRU(3, 4, seed=0), lf.LastPool()), (3,), True),
        (lf.Sequential(lf.LSTM(3, 4, bidirectional=True, seed=0), lf.MeanPool()), (3,), False),
        (
            lf.Sequential(
                lf.Upsample1D(3), lf.GRU(3, 4, seed=0), lf.MaxPool1D(2, padding="same"), lf.Flip()
            ),
            (3,),
            False,
        ),
        (lf.Graph(x := lf.Input((None, 3)), x + lf.GRU(3, 3, seed=0)(x)), (3,), True),
    ],
    ids=[
        "frames",
        "time first",
        "no state",
        "last step",
        "bidirectional",
        "other steps",
        "symbols",
    ],
)
def test_layers_are_served(model, shape, streams, tmp_path):
    sequences = [RNG.normal(size=(length, *shape)).astype(model.dtype) for length in LENGTHS]
    with client_of(model, tmp_path) as client:
        assert client.ask("GET", "/model")[1]["streams"] is streams
        for found, x in zip(predict(client, sequences)["outputs"], sequences, strict=True):
            assert_outputs(found, model(x)[0])
        if not streams:
            assert "cannot stream" in post(client, "/streams", status=422)["detail"]
            return
        x, expected = sequences[0], model.stream().run(sequences[0])
        reply = post(client, open_stream(client), {"steps": x.tolist()})
        assert_outputs(reply["outputs"], expected)
        with live(client) as socket:
            socket.send(x[0].tobytes())
            assert_outputs(np.frombuffer(socket.recv(), model.dtype), expected[0].ravel())


def test_a_stream_with_strides_answers_with_the_steps_that_are_complete(tmp_path):
    model = lf.Sequential(lf.Conv1D(3, 4, 3, stride=2, seed=0), lf.GRU(4, 2, seed=0))
    x = RNG.normal(size=(8, 3)).astype("f")
    with client_of(model, tmp_path) as client, live(client) as socket:
        first = post(client, open_stream(client), {"steps": x[:4].tolist(), "return_state": True})
        rest = post(client, open_stream(client, state=first["state"]), {"steps": x[4:].tolist()})
        assert_outputs(first["outputs"] + rest["outputs"], model(x)[0])
        replies = [socket.send(step.tobytes()) or socket.recv() for step in x]
        assert [len(reply) for reply in replies] == [0, 0, 8, 0, 8, 0, 8, 0]
        assert_outputs(np.frombuffer(b"".join(replies), "f"), model(x)[0].ravel())


def test_a_seq2seq_decodes(tmp_path):
    encoder = lf.Sequential(lf.Embedding(9, 4, seed=0), lf.GRU(4, 6, seed=0))
    model = lf.Seq2Seq(encoder, lf.GRU(4, 6, seed=0), num_tokens=20, seed=0)
    sequences = [RNG.integers(9, size=length) for length in LENGTHS]
    expected = [own.tolist() for own in model.decode(sequences, max_length=5).tokens]
    with client_of(model, tmp_path) as client:
        assert any(expected) and predict(client, sequences, max_length=5)["outputs"] == expected
        post(client, "/predict", {"sequences": [[1]], "max_length": 10**9}, 413)
        assert "only /predict" in post(client, "/streams", status=422)["detail"]


def test_a_graph_is_served_with_its_names_and_the_shapes_given(tmp_path):
    parser = pytest.importorskip("onnx.parser")
    source = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, n] x, int64[1] k, float[1, 3] h) => (float[1, 3] y, int64[1] j, float[1, 3] hn)
        <float[2, 3] w = {1, 2, 3, 4, 5, 6}>
        { y = MatMul(x, w) j = Add(k, k) hn = Add(h, y) }""")
    model = lf.from_onnx(source, state={"hn": "h"})
    with pytest.raises(SystemExit, match=r"cannot take a step.*shapes="):
        app_of(model, tmp_path)
    with pytest.raises(SystemExit, match=r"among \['x', 'k'\]"):
        app_of(model, tmp_path, shapes={"input": (1, 2)})
    step, answer = {"x": [[1, 0]], "k": [4]}, {"y": [[1, 2, 3]], "j": [8]}
    with client_of(model, tmp_path, shapes={"x": (1, 2)}) as client:
        assert post(client, "/predict", {"sequences": [[step]]})["outputs"] == [[answer]]
        path = open_stream(client, state=[[1, 1, 1]])
        reply = post(client, path, {"steps": [step, step], "return_state": True})
        assert reply == {"outputs": [answer, answer], "state": [[3, 5, 7]]}
        post(client, path, {"steps": [step | {"x": [[1, 0, 0]]}]}, 422)
        with live(client) as socket:
            socket.send(np.float32([1, 0]).tobytes() + np.int64(4).tobytes())
            assert socket.recv() == np.float32([1, 2, 3]).tobytes() + np.int64(8).tobytes()


def test_a_branching_model_takes_and_gives_each_array_by_name(tmp_path):
    x, s = lf.Input((None, 3), name="x"), lf.Input(2, name="s")
    h = lf.GRU(5, 4, seed=0)(lf.ops.concatenate([x, s]))
    model = lf.Graph([x, s], {"steps": h, "last": h[:, -1]})
    given = {"x": RNG.normal(size=(3, 3)).astype("f"), "s": np.float32([1, 2])}
    sequence, expected = {name: own.tolist() for name, own in given.items()}, model(given)[0]
    with client_of(model, tmp_path) as client:
        (found,) = post(client, "/predict", {"sequences": [sequence]})["outputs"]
        for name, own in expected.items():
            assert_outputs(found[name], own)
        steps = [sequence | {"x": step} for step in sequence["x"]]
        reply = post(client, open_stream(client), {"steps": steps})
        assert_outputs(reply["outputs"][-1]["last"], expected["last"])
        with live(client) as socket:
            socket.send(given["x"][0].tobytes() + given["s"].tobytes())
            assert_outputs(np.frombuffer(socket.recv(), "f")[:4], expected["steps"][0])


def test_what_cannot_be_served_stops_the_start(tmp_path):
    with pytest.raises(SystemExit, match="no weights"):
        app_of(lf.Softmax(), tmp_path)
    pytest.importorskip("sklearn")
    from lstmfast.estimators import LSTMRegressor

    fitted = LSTMRegressor(hidden_size=2, epochs=1).fit(np.eye(8)[..., None], range(8))
    with pytest.raises(
        SystemExit, match=r"holds LSTMRegressor\(\.\.\.\)\. This service takes layers"
    ):
        app_of(fitted, tmp_path)


def test_a_small_request_cannot_ask_for_a_huge_reply(tmp_path):
    model = lf.Sequential(lf.Embedding(9, 2), lf.GRU(2, 2), lf.Dense(2, 50_000))
    with client_of(model, tmp_path) as client:
        assert "needs 550000" in post(client, "/predict", {"sequences": [[1] * 11]}, 413)["detail"]
        post(client, "/predict", {"sequences": [[1]] * 11}, 413)
        post(client, path := open_stream(client), {"steps": [1] * 11}, 413)
        assert_outputs(post(client, path, {"steps": [1]})["outputs"], model([1])[0])
    with client_of(lf.Sequential(lf.GRU(1, 100), lf.Upsample1D(1000)), tmp_path) as client:
        post(client, "/predict", {"sequences": [[[0]] * 6]}, 413)


def test_a_state_or_an_input_that_decides_a_shape_cannot_enlarge_the_reply(tmp_path):
    parser = pytest.importorskip("onnx.parser")
    source = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[1] x, int64[1] k, float[n] h) => (float[m] y, float[m] z, float[n] hn)
        <int64[1] one = {1}>
        { copies = Add(k, one) y = Tile(x, copies) z = Add(x, h) hn = Abs(z) }""")
    step = {"x": [1], "k": [0]}
    with client_of(lf.from_onnx(source, state={"hn": "h"}), tmp_path) as client:
        assert post(client, open_stream(client), {"steps": [step]})["outputs"][0]["y"] == [1]
        reply = post(client, "/predict", {"sequences": [[step | {"k": [999]}]]}, 422)
        assert reply["detail"] == "y is served with shape (1,), not (1000,)"
        post(client, open_stream(client, state=[0] * 1000), {"steps": [step]}, 422)
        with live(client) as socket, pytest.raises(ConnectionClosedError, match="y is served"):
            socket.send(np.float32(1).tobytes() + np.int64(2).tobytes())
            socket.recv()


def test_a_body_that_stalls_is_dropped_with_its_connection(tmp_path):
    with client_of(lf.GRU(3, 4), tmp_path, idle_seconds=0.05) as client:
        client.request("POST", "/predict", b"{", {"Content-Length": "100"})
        reply = client.getresponse()
        assert (reply.status, reply.will_close) == (408, True)
