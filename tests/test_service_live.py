"""The example service's WebSocket, on loopback."""

import socket as sockets
import time
from contextlib import ExitStack

import numpy as np
import pytest
from service_support import client_of, live, post
from support import assert_close, generator
from websockets import ConnectionClosed
from websockets.frames import Frame, Opcode

import lstmfast as lf

MODEL = lf.GRU(3, 4, seed=0)
TEXT_MODEL = lf.Sequential(lf.Embedding(10, 3, seed=0), MODEL)
X = generator("live").standard_normal((5, 6, 3)).astype("f")
NEVER = 1000


def health(client):
    return client.ask("GET", "/health")[1]


def joined(stack, client, count):
    found = [stack.enter_context(live(client)) for _ in range(count)]
    while health(client)["live"] < count:
        time.sleep(0.01)
    return found


def answer(socket):
    return np.frombuffer(socket.recv(60), "f")


def closing_of(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def test_ready_clients_step_together_and_a_nan_stays_with_its_own(tmp_path):
    x = X.copy()
    x[2, 1] = np.nan
    with client_of(MODEL, tmp_path, max_wait=NEVER) as client, ExitStack() as stack:
        clients, outputs = joined(stack, client, len(x)), []
        for frames in x.swapaxes(0, 1):
            for socket, frame in zip(clients, frames, strict=True):
                socket.send(frame.tobytes())
            outputs.append([*map(answer, clients)])
        assert (health(client)["frames"], health(client)["batches"]) == (30, 6)
    y, others = np.stack(outputs, 1), [0, 1, 3, 4]
    assert_close(y[others], MODEL(X)[0][others], 2e-5)
    assert np.isnan(y[2, 1:]).all()


def test_a_silent_client_holds_up_no_other_and_frames_sent_ahead_keep_their_order(tmp_path):
    with client_of(MODEL, tmp_path) as client, ExitStack() as stack:
        _, socket = joined(stack, client, 2)
        for frame in X[0]:
            socket.send(frame.tobytes())
        assert_close(np.stack([answer(socket) for _ in X[0]]), MODEL(X[0])[0], 2e-5)


def test_a_bad_frame_closes_only_its_own_connection_and_says_why(tmp_path):
    with client_of(TEXT_MODEL, tmp_path, max_wait=NEVER) as client:
        for frame, got in [("12345678", "text"), (b"", 0), (bytes(9), 9)]:
            with live(client) as socket:
                socket.send(frame)
                code, reason = closing_of(socket)
                assert code == 1007 and f"binary, of 8 bytes, got {got}" in reason
        while health(client)["live"]:
            time.sleep(0.01)
        with ExitStack() as stack:
            good, bad = joined(stack, client, 2)
            good.send(np.int64(7).tobytes())
            bad.send(np.int64(10).tobytes())
            assert_close(answer(good), TEXT_MODEL([7])[0][0], 2e-5)
            code, reason = closing_of(bad)
            assert code == 1007 and "10" in reason


def test_live_clients_count_towards_the_bound_and_idle_ones_go(tmp_path):
    with client_of(MODEL, tmp_path, max_streams=1) as client, ExitStack() as stack:
        joined(stack, client, 1)
        post(client, "/streams", status=429)
        assert closing_of(stack.enter_context(live(client)))[0] == 1013
    with client_of(MODEL, tmp_path, idle_seconds=0.05) as client, live(client) as socket:
        assert closing_of(socket)[0] == 1001


def test_a_client_that_does_not_read_is_made_to_wait(tmp_path):
    width, most = 1 << 14, 2000
    model = lf.Sequential(lf.Dense(width, 1), lf.Dense(1, width))
    message = Frame(Opcode.BINARY, bytes(4 * width)).serialize(mask=True)
    with (
        client_of(model, tmp_path) as client,
        live(client, max_queue=1, close_timeout=0) as stuck,
        stuck.socket.dup() as raw,
    ):
        sent, left = 0, message
        # Without blocking, as the connection's own thread shares the socket.
        for _ in range(50):
            try:
                while sent < most:
                    left = left[raw.send(left, sockets.MSG_DONTWAIT) :]
                    sent, left = sent + (not left), left or message
            except BlockingIOError:
                time.sleep(0.01)
        assert sent < most and health(client)["frames"] < sent
        with live(client) as other:
            other.send(bytes(4 * width))
            assert answer(other).shape == (width,)
        raw.shutdown(sockets.SHUT_RDWR)
