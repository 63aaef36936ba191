"""A saved model over HTTP: batch prediction, and a stream for each client.

    gunicorn --pythonpath examples 'service:create_app("model.safetensors")' \
        --preload --workers 2 --worker-class uvicorn_worker.UvicornWorker --keep-alive 75

It needs the `serve` extra. docs/deployment.md shows the requests, and how a client's state reaches
the right worker.
"""

import os
import secrets
from typing import Annotated, Any

import numpy as np
from cachetools import TTLCache
from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictInt
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import lstmfast as lf

MAX_BODY_BYTES = 4 << 20
MAX_BATCH_STEPS = 20_000  # Padding included.
MAX_CHUNK_STEPS = 500  # A chunk holds up its worker's other requests.

# Finite in float32.
Number = Annotated[float, Field(strict=True, ge=-3e38, le=3e38, allow_inf_nan=False)]


def create_app(path: str, max_streams: int = 10_000, idle_seconds: float = 300) -> FastAPI:
    model = lf.load(path)
    if not (model.batch_first and model.output_size):
        raise ValueError("this service needs a batch-first model with weights")
    step_shape = () if model.takes_tokens else (model.input_size,)
    # Under --preload the weights are packed here, once, and the workers share them.
    model(np.zeros((1, 1, *step_shape)))

    features = Field(min_length=model.input_size, max_length=model.input_size)
    Step = StrictInt if model.takes_tokens else Annotated[list[Number], features]

    class Batch(BaseModel, extra="forbid"):
        sequences: list[Annotated[list[Step], Field(min_length=1)]] = Field(min_length=1)

    class Opening(BaseModel, extra="forbid"):
        state: Any = None

    class Chunk(BaseModel, extra="forbid"):
        steps: list[Step] = Field(min_length=1, max_length=MAX_CHUNK_STEPS)
        return_state: bool = False

    app = FastAPI(title="lstmfast")
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    # Only async handlers touch this, and they never await, so they take turns without a lock.
    streams = TTLCache(max_streams, idle_seconds)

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
        return {"worker": os.getpid(), "streams": len(streams)}

    # Not async, so it runs in FastAPI's threads, which all share the model.
    @app.post("/predict")
    def predict(batch: Batch):
        lengths = [len(sequence) for sequence in batch.sequences]
        if len(lengths) * max(lengths) > MAX_BATCH_STEPS:
            raise HTTPException(413, f"sequences × the longest must be at most {MAX_BATCH_STEPS}")
        y, _ = model(batch.sequences)
        rows = y if model.pools else [row[:n] for row, n in zip(y, lengths, strict=True)]
        return JSONResponse({"outputs": as_json(rows)})

    @app.post("/streams", status_code=201)
    async def open_stream(opening: Opening | None = None):
        stream = model.stream(opening.state if opening else None)
        as_json(stream.state)
        streams.expire()
        if len(streams) >= max_streams:
            raise HTTPException(429, f"this worker already has {max_streams} streams")
        name = secrets.token_urlsafe(16)
        streams[name] = stream
        return {"id": name}

    @app.post("/streams/{name}")
    async def feed_stream(name: str, chunk: Chunk):
        stream = streams.get(name)
        if stream is None:
            raise HTTPException(404, "no such stream in this worker: open one from its last state")
        stream = stream.copy()  # A refused chunk must leave the stream as it was.
        reply = {"outputs": as_json(stream.run(chunk.steps))}
        if chunk.return_state:
            reply["state"] = as_json(stream.state)
        streams[name] = stream  # This also restarts its idle time.
        return JSONResponse(reply)

    @app.delete("/streams/{name}", status_code=204)
    async def close_stream(name: str):
        if streams.pop(name, None) is None:
            raise HTTPException(404, "no such stream in this worker")

    return app


def as_json(value: Any) -> Any:
    """Outputs or a state as nested lists, which give back exactly the same numbers."""
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is not None and not np.isfinite(value).all():
        raise ValueError("the request leads to numbers that are not finite")
    return value if value is None else value.tolist()
