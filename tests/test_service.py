"""The example service, on loopback under `gunicorn --preload` with two workers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from service_support import live, open_stream, post
from support import TOLERANCE, assert_close, generator

import lstmfast as lf
from bench.serving.service import Client, a_client_of_each_worker, serving

MAX_STREAMS = 20
# Wide enough for its calls to run on a team, the one before the fork included.
MODEL = lf.Sequential(lf.LSTM(3, 400, seed=0), lf.GRU(400, 8, seed=0), lf.Dense(8, 2, seed=0))
TEXT_MODEL = lf.Sequential(lf.Embedding(10, 4, seed=0), lf.RNN(4, 5, seed=0))
X = generator("service").standard_normal((8, 12, 3))
STEP = [0.0, 1.0, 2.0]


@contextmanager
def clients_of(model, folder, **settings):
    lf.save(model, folder / "model.safetensors")
    with (
        serving(folder / "model.safetensors", **settings) as port,
        a_client_of_each_worker(port) as clients,
    ):
        yield list(clients.values())


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with clients_of(MODEL, tmp_path_factory.mktemp("service"), max_streams=MAX_STREAMS) as found:
        yield found


def assert_outputs(outputs, expected):
    assert_close(np.array(outputs), expected, TOLERANCE["float32"])


def test_both_workers_predict_ragged_batches(clients):
    sequences = [row[:length] for row, length in zip(X, [12, 1, 5, 12, 3, 7, 2, 9], strict=True)]
    for client in clients:
        reply = post(client, "/predict", {"sequences": [row.tolist() for row in sequences]})
        for outputs, sequence in zip(reply["outputs"], sequences, strict=True):
            assert_outputs(outputs, MODEL(sequence)[0])


def test_a_forked_worker_answers_live_frames(clients):
    with live(clients[0]) as socket:
        assert not socket.protocol.extensions
        for step, expected in zip(X[0], MODEL(X[0])[0], strict=True):
            socket.send(step.astype("f").tobytes())
            assert_outputs(np.frombuffer(socket.recv(), "f"), expected)


def test_concurrent_clients_each_get_their_own_outputs(clients):
    def visit(x):
        with closing(Client(clients[0].port)) as client:
            path = open_stream(client)
            chunks = [post(client, path, {"steps": steps.tolist()}) for steps in np.split(x, 4)]
            whole = post(client, "/predict", {"sequences": [x.tolist()]})
            assert client.ask("DELETE", path)[0] == 204
            post(client, path, {"steps": [STEP]}, 404)
        return [np.concatenate([chunk["outputs"] for chunk in chunks]), whole["outputs"][0]]

    with ThreadPoolExecutor(len(X)) as pool:
        for both, expected in zip(pool.map(visit, X), MODEL(X)[0], strict=True):
            assert_outputs(both, np.stack([expected, expected]))


def test_another_worker_refuses_a_stream_and_then_resumes_it_from_its_state(clients):
    first, second = clients
    path, start, rest = open_stream(first), X[0, :5].tolist(), X[0, 5:].tolist()
    state = post(first, path, {"steps": start, "return_state": True})["state"]
    post(second, path, {"steps": rest}, 404)
    resumed = post(second, open_stream(second, state=state), {"steps": rest})
    assert resumed == post(first, path, {"steps": rest})
    assert_outputs(resumed["outputs"], MODEL(X[0])[0][5:])


BAD_STEPS = [
    [],
    STEP,
    [STEP, STEP[:2]],
    [[*STEP, 3.0]],
    [[STEP]],
    [["1", 2, 3]],
    [[None, 2, 3]],
    [[True, 2, 3]],
    [[float("nan"), 2, 3]],
    [[float("inf"), 2, 3]],
    [[1e300, 2, 3]],
    [[10**400, 2, 3]],
    "text",
    None,
]


def test_bad_steps_get_a_4xx_and_leave_the_stream_as_it_was(clients):
    client = clients[0]
    path = open_stream(client)
    for steps in BAD_STEPS:
        assert "sequences" in post(client, "/predict", {"sequences": [steps]}, 422)["detail"]
        assert "steps" in post(client, path, {"steps": steps}, 422)["detail"]
    post(client, path, {"steps": [STEP] * 501}, 422)
    assert_outputs(post(client, path, {"steps": X[0].tolist()})["outputs"], MODEL(X[0])[0])


def test_bad_states_get_a_4xx(clients):
    nan = np.full((1, 8), np.nan).tolist()
    for state in [1, "text", {}, [None], [None, [[1.0]], None], [None, nan, None], [3, 4, 5]]:
        post(clients[0], "/streams", {"state": state}, 422)


def test_malformed_and_oversized_requests_get_a_4xx(clients):
    padded = json.dumps({"sequences": [[STEP]] * 200 + [[STEP] * 200]}).encode()
    bodies = [b"", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b"[]", b'{"sequence": []}', padded]
    for path in ("/predict", "/streams/unknown"):
        for body in bodies:
            assert clients[0].ask("POST", path, body)[0] in (400, 413, 422), body[:20]
    assert clients[0].ask("DELETE", "/streams/unknown")[0] == 404
    with closing(Client(clients[0].port)) as client:
        client.request("POST", "/predict", headers={"Content-Length": str(10**9)})
        assert client.getresponse().status == 413


def test_a_full_worker_refuses_new_streams_and_keeps_the_old(clients):
    client = clients[1]
    room = MAX_STREAMS - client.ask("GET", "/health")[1]["streams"]
    paths = [open_stream(client) for _ in range(room)]
    post(client, "/streams", status=429)
    for path in paths:
        post(client, path, {"steps": [STEP]})
        client.ask("DELETE", path)
    open_stream(client)


def test_tokens_are_served_and_idle_streams_expire(tmp_path):
    with clients_of(TEXT_MODEL, tmp_path, max_streams=1, idle_seconds=0.2) as (client, _):
        reply = post(client, "/predict", {"sequences": [[1, 2, 9]]})
        assert_outputs(reply["outputs"], TEXT_MODEL([[1, 2, 9]])[0])
        for token in (10, -1, 1.5, 10**30):
            post(client, "/predict", {"sequences": [[token]]}, 422)
        path = open_stream(client)
        time.sleep(0.25)
        open_stream(client)
        post(client, path, {"steps": [1]}, 404)
