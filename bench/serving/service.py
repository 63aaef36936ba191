"""The example service under gunicorn on loopback, and a client for it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE_SECONDS = 120
WORKERS = 2


class Client(HTTPConnection):
    """One connection, so one worker answers all of its requests."""

    def __init__(self, port: int) -> None:
        super().__init__("127.0.0.1", port, timeout=PATIENCE_SECONDS)

    def ask(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """The status and the reply. Bytes are sent as they are, and anything else as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.request(method, path, body, {"Content-Type": "application/json"})
        response = self.getresponse()
        content = response.read()
        is_json = content and response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(content) if is_json else content


@contextmanager
def serving(model: Path, workers: int = WORKERS, **settings: Any) -> Iterator[int]:
    """The port of workers that were forked from a process that had warmed the model up."""
    arguments = [repr(str(model)), *(f"{name}={value!r}" for name, value in settings.items())]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # gunicorn sets this too, but a connection made before it starts would wait 40 ms a reply.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        command = [
            *(sys.executable, "-m", "gunicorn", f"service:create_app({', '.join(arguments)})"),
            *("--pythonpath", str(EXAMPLES), "--preload", "--workers", str(workers)),
            *("--worker-class", "service.Worker", "--keep-alive", "600"),
            *("--bind", f"fd://{listener.fileno()}", "--no-control-socket"),
            *("--log-level", "warning"),
        ]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True)
    try:
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def a_client_of_each_worker(port: int) -> Iterator[dict[int, Client]]:
    """By the worker's process id."""
    clients: dict[int, Client] = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    with ExitStack() as stack:
        while len(clients) < WORKERS:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(clients)} of {WORKERS} workers answered")
            client = Client(port)
            worker = client.ask("GET", "/health")[1]["worker"]
            if worker in clients:
                client.close()
                time.sleep(0.01)
            else:
                clients[worker] = stack.enter_context(closing(client))
        yield clients
