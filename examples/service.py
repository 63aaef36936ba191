"""A saved model as a service: batches and streams over HTTP, and live frames over a WebSocket.

    gunicorn --pythonpath examples 'service:create_app("model.safetensors")' \
        --preload --workers 2 --worker-class service.Worker --keep-alive 75

It needs the `serve` extra. docs/deployment.md shows the requests, and how a client's state reaches
the right worker.
"""

import asyncio
import gc
import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from cachetools import TTLCache
from fastapi import FastAPI, HTTPException, WebSocket, WebSocketDisconnect, status
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictBool, StrictInt
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from typing_extensions import TypedDict
from uvicorn_worker import UvicornWorker

import lstmfast as lf
from lstmfast.layers import ImportedGraph

MAX_BODY_BYTES = 4 << 20
MAX_REPLY_NUMBERS = 500_000  # About 10 MB of JSON.
MAX_BATCH_STEPS = 20_000  # Padding included.
MAX_CHUNK_STEPS = 500  # A chunk holds up its worker's other requests.
SEQUENCES_AT_ONCE = 256  # Each needs a state, however short it is.
FRAMES_AT_ONCE = 64  # More would cost no less for each, and the first would wait longer.
DEPARTURES_PER_COLLECTION = 200

# By NumPy's letter for the kind. A float must be finite in float32.
NUMBERS = {
    "f": Annotated[float, Field(strict=True, ge=-3e38, le=3e38, allow_inf_nan=False)],
    "i": StrictInt,
    "u": StrictInt,
    "b": StrictBool,
}


class Worker(UvicornWorker):
    CONFIG_KWARGS = {  # noqa: RUF012
        # Audio hardly compresses, and a small compressed message can stand for a huge one.
        "ws_per_message_deflate": False,
        "ws_max_size": MAX_BODY_BYTES,
        # Or one stalled client would hold up a restart until gunicorn kills the worker.
        "timeout_graceful_shutdown": 5,
    }


def with_deadline(app: ASGIApp, seconds: float) -> ASGIApp:
    """A client that stalls or vanishes in the middle of a body would keep its memory for ever."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.get_running_loop().time() + seconds

        async def receive_in_time() -> Message:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    return await receive()
            raise HTTPException(408, f"the body took over {seconds} s", {"Connection": "close"})

        await app(scope, receive_in_time if scope["type"] == "http" else receive, send)

    return limited


class Served:
    """A model, and what one step of it takes and gives, as records with a field for each array."""

    def __init__(self, path: str, shapes: Mapping[str, Sequence[int]]) -> None:
        self.model = model = lf.load(path)
        if not isinstance(model, lf.Layer):
            raise SystemExit(
                f"{path} holds {type(model).__name__}(...). This service takes layers, Sequential, "
                "Seq2Seq and Graph. An estimator needs its own predict around its network"
            )
        self.is_imported = isinstance(model, ImportedGraph)
        # The names of the inputs and of the outputs that a whole sequence has only one of.
        self.static_inputs, self.static_outputs = set(), {"y"} if model.pools else set()
        if isinstance(model, lf.Graph) and not self.is_imported and model.uses_time:
            self.static_inputs, self.static_outputs = (
                {name for name, own in side.items() if "time" not in own.shape}
                for side in (model.inputs, model.outputs)
            )
        self.takes = self._record(shapes)
        # Under --preload the weights are packed and the plans made here, for all the workers.
        self.gives, self.why_no_streams = self._outputs(path), None
        if len(self.takes.names) == 1:
            # A model may refuse so short a sequence, and still take others.
            with suppress(ValueError):
                self.predict([np.zeros(1, self.takes)[self.takes.names[0]]], max_length=1)
        try:
            frames = np.zeros(FRAMES_AT_ONCE, self.takes)
            lf.step_many([model.stream() for _ in frames], unpacked(frames))
        except (TypeError, ValueError) as error:
            self.why_no_streams = str(error)

    def _record(self, shapes: Mapping[str, Sequence[int]]) -> np.dtype:
        model = self.model
        if isinstance(model, lf.Graph):
            fields = {name: (own.dtype, self._step(own)) for name, own in model.inputs.items()}
        elif model.takes_tokens:
            fields = {"x": (np.int64, ())}
        elif model.input_size and model.dtype:
            fields = {"x": (model.dtype, model.input_shape or (model.input_size,))}
        else:
            raise SystemExit(f"{model} has no weights that fix its width, which this service needs")
        if not shapes.keys() <= fields.keys():
            raise SystemExit(f"shapes must name inputs among {list(fields)}, got {list(shapes)}")
        return np.dtype([(n, kind, tuple(shapes.get(n, own))) for n, (kind, own) in fields.items()])

    def _step(self, declared: Any) -> tuple[int, ...]:
        if self.is_imported:
            return declared.sized()
        return tuple(size for size in declared.shape if isinstance(size, int))

    def _outputs(self, path: str) -> np.dtype:
        model = self.model
        if model.takes_targets:
            return np.dtype([("y", np.int64)])
        if not isinstance(model, lf.Graph):
            return np.dtype([("y", model.dtype, model.output_shape or (model.output_size,))])
        if not self.is_imported:
            return np.dtype([(n, own.dtype, self._step(own)) for n, own in model.outputs.items()])
        try:
            y = model.stream().step(unpacked(np.zeros((), self.takes)))
        except ValueError as error:
            raise SystemExit(
                f"{path} cannot take a step of {described(self.takes)}: {error}. Where a graph "
                "leaves sizes free, give them as in create_app(path, shapes={'input': (1, 576)})"
            ) from error
        named = by_name(y, model.outputs)
        return np.dtype([(name, array.dtype, array.shape) for name, array in named.items()])

    def sequence_type(self) -> Any:
        """A list of steps. But each input of a model written on symbols has steps of its own."""
        if self.is_imported or len(self.takes.names) == 1:
            return Annotated[list[json_type(self.takes)], Field(min_length=1)]
        fields = {name: json_type(self.takes[[name]]) for name in self.takes.names}
        for name in fields.keys() - self.static_inputs:
            fields[name] = Annotated[list[fields[name]], Field(min_length=1)]
        return TypedDict("Sequence", fields)

    def length(self, sequence: Any) -> int:
        if not isinstance(sequence, dict):
            return len(sequence)
        return max(len(steps) for name, steps in sequence.items() if name not in self.static_inputs)

    def predict(self, sequences: list[Any], max_length: int) -> list[Any]:
        model = self.model
        if self.is_imported:
            return [self.run(model.stream(), sequence) for sequence in sequences]
        if isinstance(model, lf.Graph):
            return [model(sequence)[0] for sequence in sequences]
        if model.takes_targets:
            return model.decode(sequences, max_length=max_length).tokens
        y, _ = model(sequences)
        if model.pools:
            return list(y)
        lengths = model.output_lengths([*map(len, sequences)])
        rows = y if model.batch_first else y.swapaxes(0, 1)
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def run(self, stream: lf.Stream, steps: list[Any]) -> Any:
        if isinstance(self.model, lf.Graph) and (self.is_imported or isinstance(steps[0], dict)):
            return [self.checked(stream.step(step)) for step in steps]
        return stream.run(steps)

    def checked(self, y: Any, leading_axes: int = 0) -> Any:
        """An imported graph's state or input may decide a shape, and so the size of the reply."""
        for name, array in by_name(y, self.gives.names).items() if self.is_imported else ():
            if (shape := array.shape[leading_axes:]) != self.gives[name].shape:
                raise ValueError(
                    f"{name} is served with shape {self.gives[name].shape}, not {shape}"
                )
        return y

    def stream(self, state: Any = None) -> lf.Stream:
        if self.why_no_streams:
            raise ValueError(f"only /predict is served, since {self.why_no_streams}")
        return self.model.stream(state)

    def check_reply(self, sequences: int, steps: int, *, is_stream: bool = False) -> None:
        """Before any work, since a few tokens can ask for many times their size."""
        model, names = self.model, self.gives.names
        counts = {n: 1 if n in self.static_outputs and not is_stream else steps for n in names}
        has_steps = model.uses_time and not (self.is_imported or model.takes_targets)
        if has_steps and (timed := [name for name in names if name not in self.static_outputs]):
            # Strides and upsampling change the count.
            own = model.output_lengths([steps] if len(self.takes.names) == 1 else {
                name: [steps] for name in self.takes.names if name not in self.static_inputs
            })  # fmt: skip
            counts |= {n: int((own[n] if isinstance(own, dict) else own)[0]) for n in timed}
        numbers = sequences * sum(counts[n] * math.prod(self.gives[n].shape) for n in names)
        if numbers > MAX_REPLY_NUMBERS and sequences * steps > 1:
            raise HTTPException(
                413, f"a reply holds at most {MAX_REPLY_NUMBERS} numbers, and this needs {numbers}"
            )


def by_name(y: Any, names: Iterable[str]) -> dict[str, Any]:
    return y if isinstance(y, dict) else dict.fromkeys(names, y)


def unpacked(records: np.ndarray) -> Any:
    """As a model takes them: one array, or a dict of several."""
    arrays = {name: records[name].copy() for name in records.dtype.names}
    return arrays if len(arrays) > 1 else arrays.popitem()[1]


def packed(y: Any, record: np.dtype) -> np.ndarray:
    """A record for each row of a model's output, or of its several."""
    named = by_name(y, record.names)
    records = np.empty(len(named[record.names[0]]), record)
    for name in record.names:
        records[name] = named[name]
    return records


def described(record: np.dtype) -> dict[str, Any]:
    return {n: {"dtype": record[n].base.name, "shape": record[n].shape} for n in record.names}


def json_type(record: np.dtype) -> Any:
    """Nested lists of just the right lengths, or a dict of several."""
    fields = {}
    for name in record.names:
        fields[name] = NUMBERS[record[name].base.kind]
        for size in reversed(record[name].shape):
            fields[name] = Annotated[list[fields[name]], Field(min_length=size, max_length=size)]
    return TypedDict("Step", fields) if len(fields) > 1 else fields.popitem()[1]


def as_json(value: Any) -> Any:
    """Outputs or a state as nested lists, which give back exactly the same numbers."""
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is not None and not np.isfinite(value).all():
        raise ValueError("the request leads to numbers that are not finite")
    return value if value is None else np.asarray(value).tolist()


class Batcher:
    """Steps together the clients whose frames have come. It lives on the event loop."""

    def __init__(self, served: Served, max_wait: float) -> None:
        self.served, self.max_wait = served, max_wait
        self.clients = self.departures = self.frames = self.batches = 0
        self.ready: list[tuple[lf.Stream, bytes, asyncio.Future[bytes]]] = []
        self.timer: asyncio.TimerHandle | None = None

    def step(self, stream: lf.Stream, frame: bytes) -> asyncio.Future[bytes]:
        loop = asyncio.get_running_loop()
        self.ready.append((stream, frame, reply := loop.create_future()))
        if len(self.ready) >= min(self.clients, FRAMES_AT_ONCE):
            self.flush()
        elif self.timer is None:
            self.timer = loop.call_later(self.max_wait, self.flush)
        return reply

    def leave(self) -> None:
        self.clients, self.departures = self.clients - 1, self.departures + 1
        # A closed socket leaves cycles of references, which Python would let pile up for minutes.
        if not self.departures % DEPARTURES_PER_COLLECTION:
            gc.collect()

    def flush(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        ready, self.ready, self.timer = self.ready, [], None
        if ready := [client for client in ready if not client[2].cancelled()]:
            self.answer(ready)

    def answer(self, ready: list[tuple[lf.Stream, bytes, asyncio.Future[bytes]]]) -> None:
        streams, frames, replies = zip(*ready, strict=True)
        try:
            y = lf.step_many(streams, unpacked(np.frombuffer(b"".join(frames), self.served.takes)))
            self.served.checked(y, leading_axes=1)
        except Exception as error:
            if len(ready) == 1:
                replies[0].set_exception(error)
                return
            # A refused call moves no stream, so only the client with the bad frame need fail.
            for client in ready:
                self.answer([client])
            return
        # After strides or upsampling, each stream has its own count of steps, perhaps none.
        if isinstance(y, list):
            arrays = [own.values() if isinstance(own, dict) else [own] for own in y]
            answers = [b"".join(map(np.ndarray.tobytes, own)) for own in arrays]
        else:
            answers = [record.tobytes() for record in packed(y, self.served.gives)]
        for reply, answer in zip(replies, answers, strict=True):
            reply.set_result(answer)
        self.frames, self.batches = self.frames + len(ready), self.batches + 1


def create_app(
    path: str,
    max_streams: int = 10_000,
    idle_seconds: float = 300,
    *,
    max_wait: float = 0.002,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> FastAPI:
    served = Served(path, shapes or {})
    batcher = Batcher(served, max_wait)
    Step, OneSequence = json_type(served.takes), served.sequence_type()

    class Batch(BaseModel, extra="forbid"):
        sequences: list[OneSequence] = Field(min_length=1)
        max_length: StrictInt = Field(100, ge=1)  # Of what a Seq2Seq decodes.

    class Opening(BaseModel, extra="forbid"):
        state: Any = None

    class Chunk(BaseModel, extra="forbid"):
        steps: list[Step] = Field(min_length=1, max_length=MAX_CHUNK_STEPS)
        return_state: bool = False

    app = FastAPI(title="lstmfast")
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(with_deadline, idle_seconds)
    # Only async handlers touch this, and none awaits meanwhile, so they take turns without a lock.
    streams = TTLCache(max_streams, idle_seconds)

    def is_full() -> bool:
        streams.expire()
        return len(streams) + batcher.clients >= max_streams

    @app.exception_handler(RequestValidationError)
    async def malformed(_, error):
        # The default reply repeats the input, and fails on a NaN in it.
        first = error.errors()[0]
        return JSONResponse({"detail": f"{'.'.join(map(str, first['loc']))}: {first['msg']}"}, 422)

    @app.exception_handler(TypeError)
    @app.exception_handler(ValueError)
    async def refused_by_the_model(_, error):
        return JSONResponse({"detail": str(error)}, 422)

    @app.get("/health")
    async def health():
        streams.expire()
        live = {"live": batcher.clients, "frames": batcher.frames, "batches": batcher.batches}
        return {"worker": os.getpid(), "streams": len(streams), **live}

    @app.get("/model")
    async def model():
        steps = {"inputs": described(served.takes), "outputs": described(served.gives)}
        return steps | {"streams": not served.why_no_streams}

    # Not async, so it runs in FastAPI's threads, which all share the model.
    @app.post("/predict")
    def predict(batch: Batch):
        count, longest = len(batch.sequences), max(map(served.length, batch.sequences))
        if served.model.takes_targets:
            longest = max(longest, batch.max_length)
        if count * longest > MAX_BATCH_STEPS:
            raise HTTPException(413, f"sequences × the longest must be at most {MAX_BATCH_STEPS}")
        served.check_reply(count, longest)
        outputs = []
        for start in range(0, count, SEQUENCES_AT_ONCE):
            sequences = batch.sequences[start : start + SEQUENCES_AT_ONCE]
            outputs += as_json(served.predict(sequences, batch.max_length))
        return JSONResponse({"outputs": outputs})

    @app.post("/streams", status_code=201)
    async def open_stream(opening: Opening | None = None):
        stream = served.stream(opening.state if opening else None)
        as_json(stream.state)
        if is_full():
            raise HTTPException(429, f"this worker already has {max_streams} streams")
        name = secrets.token_urlsafe(16)
        streams[name] = stream
        return {"id": name}

    @app.post("/streams/{name}")
    async def feed_stream(name: str, chunk: Chunk):
        stream = streams.get(name)
        if stream is None:
            raise HTTPException(404, "no such stream in this worker: open one from its last state")
        served.check_reply(1, len(chunk.steps), is_stream=True)
        stream = stream.copy()  # A refused chunk must leave the stream as it was.
        reply = {"outputs": as_json(served.run(stream, chunk.steps))}
        if chunk.return_state:
            reply["state"] = as_json(stream.state)
        streams[name] = stream  # This also restarts its idle time.
        return JSONResponse(reply)

    @app.delete("/streams/{name}", status_code=204)
    async def close_stream(name: str):
        if streams.pop(name, None) is None:
            raise HTTPException(404, "no such stream in this worker")

    async def answer_frames(socket: WebSocket) -> tuple[int, str]:
        """Returns why the connection is to close.

        A frame is read only once the reply before it is on its way. So a client that sends too
        fast, or does not read, fills its own buffers and then waits.
        """
        size = served.takes.itemsize
        try:
            stream = served.stream()
            while True:
                async with asyncio.timeout(idle_seconds):
                    message = await socket.receive()
                    if message["type"] == "websocket.disconnect":
                        raise WebSocketDisconnect
                    if (frame := message.get("bytes")) is None or len(frame) != size:
                        got = "text" if frame is None else len(frame)
                        raise ValueError(f"a frame must be binary, of {size} bytes, got {got}")
                    await socket.send_bytes(await batcher.step(stream, frame))
        except ValueError as error:
            return status.WS_1007_INVALID_FRAME_PAYLOAD_DATA, str(error)
        except TimeoutError:
            return status.WS_1001_GOING_AWAY, f"idle for {idle_seconds} seconds"

    @app.websocket("/live")
    async def live(socket: WebSocket):
        with suppress(WebSocketDisconnect, TimeoutError):
            await socket.accept()
            code, reason = status.WS_1013_TRY_AGAIN_LATER, f"this worker has {max_streams} streams"
            if not is_full():
                batcher.clients += 1
                try:
                    code, reason = await answer_frames(socket)
                finally:
                    batcher.leave()
            async with asyncio.timeout(1):
                # The protocol has room for 123 bytes.
                await socket.close(code, reason.encode()[:123].decode(errors="ignore"))

    # A full collection would walk all that has been imported, and hold up every client meanwhile.
    gc.freeze()
    return app
