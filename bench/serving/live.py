"""Hold real-time Silero clients on the example service's WebSocket, on loopback.

Each client sends a frame every 32 ms for a few seconds, leaves, and is replaced by a new one. Every
answer is checked. A latency runs from when its frame was due, so a late sender hides nothing.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uvloop
from numpy.lib.stride_tricks import sliding_window_view
from scipy.io import wavfile
from websockets.asyncio.client import connect

import lstmfast as lf
from bench.harness.arena import positive
from bench.harness.report import print_row, write_json
from bench.serving.service import Client, serving
from bench.serving.soak import FLAT_MEGABYTES
from bench.serving.startup import resident_megabytes

RATE, HOP, CONTEXT = 16_000, 512, 64
FRAME_SECONDS = HOP / RATE
# A client stays for between these many frames, in one of this many places of the recording.
SHORTEST, LONGEST, EXCERPTS = 30, 180, 16
ROUNDS, TOLERANCE = 10, 1e-4


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    visits: int = 0
    wrong: int = 0


def excerpts(model: lf.Layer, recording: Path) -> list[tuple[list[bytes], list[float]]]:
    """Frames, with the answers of plain calls in this process."""
    samples = wavfile.read(recording)[1].astype(np.float32) / 32768
    frames = sliding_window_view(samples, CONTEXT + HOP)[::HOP, None]
    found = []
    for start in np.linspace(0, len(frames) - LONGEST, EXCERPTS, dtype=int):
        own, state, answers = frames[start : start + LONGEST], None, []
        for frame in own:
            y, state = model(frame, state)
            answers.append(y.item())
        found.append(([frame.tobytes() for frame in own], answers))
    return found


async def visit(port: int, frames: list[bytes], answers: list[float], tally: Tally) -> None:
    async with connect(f"ws://127.0.0.1:{port}/live", compression=None, proxy=None) as socket:
        due = time.perf_counter()
        for frame, answer in zip(frames, answers, strict=False):
            await asyncio.sleep(due - time.perf_counter())
            await socket.send(frame)
            (found,) = memoryview(await socket.recv()).cast("f")
            tally.latencies.append(time.perf_counter() - due)
            tally.wrong += not abs(found - answer) <= TOLERANCE
            due += FRAME_SECONDS
    tally.visits += 1


async def load(
    port: int, worker: int, speech: list, clients: int, seconds: float
) -> tuple[Tally, list[float]]:
    """Also gives the worker's memory after each round."""
    tally, memory, rng = Tally(), [], np.random.default_rng(0)
    end = time.perf_counter() + seconds

    async def one_after_another() -> None:
        await asyncio.sleep(rng.uniform(0, seconds / ROUNDS))
        while (left := int((end - time.perf_counter()) / FRAME_SECONDS)) > 0:
            frames, answers = speech[rng.integers(EXCERPTS)]
            await visit(port, frames[: min(rng.integers(SHORTEST, LONGEST), left)], answers, tally)

    print_row("frames", "visits", "wrong", "worker, MB")
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(one_after_another())
        for _ in range(ROUNDS):
            await asyncio.sleep(seconds / ROUNDS)
            memory.append(resident_megabytes(worker))
            print_row(f"{len(tally.latencies):,}", tally.visits, tally.wrong, f"{memory[-1]:.1f}")
    return tally, memory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench live", description=__doc__)
    parser.add_argument("models", type=Path, help="has silero_vad/ and audio/speech.wav in it")
    parser.add_argument("--clients", type=positive, default=200, help="(%(default)s)")
    parser.add_argument("--seconds", type=positive, default=60, help="(%(default)s)")
    parser.add_argument("--untimed", action="store_true", help="fail only on a wrong answer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    arguments = parser.parse_args()
    model = lf.from_onnx(
        arguments.models / "silero_vad/silero_vad.onnx",
        state={"stateN": "state"},
        constants={"sr": RATE},
    )
    speech = excerpts(model, arguments.models / "audio/speech.wav")
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        lf.save(model, path := Path(folder, "silero.safetensors"))
        with (
            serving(path, workers=1, shapes={"input": (1, CONTEXT + HOP)}) as port,
            closing(Client(port)) as client,
        ):
            worker = client.ask("GET", "/health")[1]["worker"]
            tally, memory = uvloop.run(
                load(port, worker, speech, arguments.clients, arguments.seconds)
            )
            health = client.ask("GET", "/health")[1]
    median, tail, worst = 1000 * np.percentile(tally.latencies, [50, 99, 100])
    # The clients join in the first round, and the allocator settles in the second.
    growth = max(memory[2:]) - memory[1]
    print(f"{tally.wrong} wrong answers; {health['frames'] / health['batches']:.1f} frames a batch")
    print(f"latency: median {median:.1f} ms, 99th percentile {tail:.1f} ms, worst {worst:.1f} ms")
    print(f"the worker grew by {growth:.2f} MB at most after the first fifth")
    write_json(arguments.json, wrong=tally.wrong, median=median, p99=tail, megabytes=memory)
    is_steady = growth <= FLAT_MEGABYTES and tail < 1000 * FRAME_SECONDS
    if tally.wrong or not (is_steady or arguments.untimed):
        raise SystemExit(
            f"failed: expected no wrong answer, growth under {FLAT_MEGABYTES} MB, and a 99th "
            "percentile under one frame"
        )
