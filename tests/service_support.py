"""The example service on loopback, in a thread of this process, which starts far sooner."""

import gc
import socket
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Thread

import pytest

import lstmfast as lf

pytest.importorskip("uvicorn_worker", reason="needs the serve extra")
sys.path.append(str(Path(__file__).parent.parent))

import uvicorn
from websockets.sync.client import connect

from bench.serving.service import PATIENCE_SECONDS, Client
from examples import service


def app_of(model, folder, **settings):
    lf.save(model, folder / "model.safetensors")
    try:
        return service.create_app(folder / "model.safetensors", **settings)
    finally:
        gc.unfreeze()


@contextmanager
def client_of(model, folder, **settings):
    options = service.Worker.CONFIG_KWARGS | {"log_level": "critical", "loop": "asyncio"}
    server = uvicorn.Server(uvicorn.Config(app_of(model, folder, **settings), **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with closing(Client(listener.getsockname()[1])) as client:
                yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def post(client, path, body=None, status=200):
    found, reply = client.ask("POST", path, body)
    assert found == status, reply
    return reply


def open_stream(client, **body):
    return f"/streams/{post(client, '/streams', body or None, 201)['id']}"


def live(client, **options):
    address = f"ws://127.0.0.1:{client.port}/live"
    return connect(address, proxy=None, open_timeout=PATIENCE_SECONDS, **options)
