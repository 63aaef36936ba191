"""Cells written as equations: an LSTM against the built-in one, and the sLSTM against its peers."""

import argparse
import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import lstmfast as lf
from lstmfast import ops

# Sequences, steps, inputs and units.
SHAPES = [(1, 100, 16, 32), (16, 50, 16, 32), (32, 100, 64, 128), (64, 100, 256, 512)]
TOLERANCE, TURN_SECONDS = 1e-3, 0.05

Work = Callable[[], Any]
Measure = Callable[[list[Work]], list[float]]
Arrays = dict[str, Any]


def lstm(op: Any, sums: Any, c: Any) -> tuple[Any, ...]:
    i, f, g, o = op.split(sums, 4)
    c = op.sigmoid(f) * c + op.sigmoid(i) * op.tanh(g)
    return op.sigmoid(o) * op.tanh(c), c


def slstm(op: Any, sums: Any, c: Any, n: Any, m: Any) -> tuple[Any, ...]:
    i, f, z, o = op.split(sums, 4)
    kept = op.log_sigmoid(f) + m
    m = op.maximum(kept, i)
    i, f = op.exp(i - m), op.exp(kept - m)
    c, n = f * c + i * op.tanh(z), f * n + i
    return op.sigmoid(o) * c / n, c, n, m


def custom(equations: Callable[..., Any], states: int, inputs: int, units: int) -> lf.CustomRNN:
    def step(x: Any, h: Any, *rest: Any) -> Any:
        from_x = lf.Dense(inputs, 4 * units)(x, name="x")
        from_h = lf.Dense(units, 4 * units, bias=False)(h, name="h")
        return equations(ops, from_x + from_h, *rest)

    return lf.CustomRNN(step, inputs, [units] * states, seed=0)


def training(layer: lf.Layer, x: Any, dy: Any) -> Work:
    """Forward, and backward to the weights."""
    return lambda: layer.forward(x)[2](dy, input_grad=False)[2]


def pytorch_loop(weights: Arrays, x: Any, dy: Any) -> Work:
    """The input's product is taken before the loop, as it is in ours."""
    import torch

    torch.set_num_threads(lf.get_num_threads())
    op = SimpleNamespace(
        split=lambda sums, parts: sums.chunk(parts, -1), log_sigmoid=torch.nn.functional.logsigmoid,
        maximum=torch.maximum, exp=torch.exp, tanh=torch.tanh, sigmoid=torch.sigmoid,
    )  # fmt: skip
    w = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    x, dy = torch.tensor(x.swapaxes(0, 1).copy()), torch.tensor(dy.swapaxes(0, 1).copy())

    def work() -> Arrays:
        h, *rest = [torch.zeros(dy.shape[1:])] * 4
        outputs, recurrent = [], w["h_weight_l0"].T
        for sums in torch.nn.functional.linear(x, w["x_weight_l0"], w["x_bias_l0"]).unbind():
            h, *rest = slstm(op, torch.addmm(sums, h, recurrent), *rest)
            outputs.append(h)
        return dict(
            zip(w, torch.autograd.grad(torch.stack(outputs), [*w.values()], dy), strict=True)
        )

    return work


def jax_scan(weights: Arrays, x: Any, dy: Any) -> Work:
    import jax
    import jax.numpy as jnp

    op = SimpleNamespace(
        split=lambda sums, parts: jnp.split(sums, parts, -1), log_sigmoid=jax.nn.log_sigmoid,
        maximum=jnp.maximum, exp=jnp.exp, tanh=jnp.tanh, sigmoid=jax.nn.sigmoid,
    )  # fmt: skip

    def total(w: Arrays, x: Any, dy: Any) -> Any:
        recurrent = w["h_weight_l0"].T

        def step(state: Any, sums: Any) -> Any:
            state = slstm(op, sums + state[0] @ recurrent, *state[1:])
            return state, state[0]

        sums = x @ w["x_weight_l0"].T + w["x_bias_l0"]
        return jnp.vdot(jax.lax.scan(step, (jnp.zeros(dy.shape[1:]),) * 4, sums)[1], dy)

    gradient = jax.jit(jax.grad(total))
    arguments = jax.device_put((weights, x.swapaxes(0, 1), dy.swapaxes(0, 1)))
    return lambda: jax.block_until_ready(gradient(*arguments))


PEERS = {"torch": pytorch_loop, "jax": jax_scan}


def least_times(works: list[Work], seconds: float, clock: Callable[[], float]) -> list[float]:
    """In milliseconds. The works take turns, so that all meet the same load."""
    best, deadline, rounds = [math.inf] * len(works), clock() + seconds, 0
    while (rounds := rounds + 1) <= 3 or clock() < deadline:
        for index, work in enumerate(works):
            # A turn is long enough to warm the caches again.
            turn_ends = clock() + TURN_SECONDS
            while (began := clock()) < turn_ends:
                work()
                best[index] = min(best[index], 1e3 * (clock() - began))
    return best


def compare_lstms(x: Any, dy: Any, measure: Measure) -> None:
    sizes = x.shape[-1], dy.shape[-1]
    layers = custom(lstm, 2, *sizes), lf.LSTM(*sizes, seed=0)
    modes: dict[str, list[Work]] = {
        "inference": [functools.partial(layer, x) for layer in layers],
        "training": [training(layer, x, dy) for layer in layers],
    }
    for mode, works in modes.items():
        own, built_in = measure(works)
        print(f"  LSTM {mode:<10}{own:9.3f}, built in {built_in:.3f}: {own / built_in:.2f}× that")


def race_slstm(x: Any, dy: Any, peers: list[str], measure: Measure) -> None:
    layer = custom(slstm, 4, x.shape[-1], dy.shape[-1])
    works = [training(layer, x, dy), *[PEERS[name](layer.parameters(), x, dy) for name in peers]]
    expected, *found = [work() for work in works]
    for name, gradient in expected.items():
        errors = [abs(np.asarray(own[name]) - gradient).max() for own in found]
        if not all(error <= TOLERANCE * abs(gradient).max() for error in errors):
            raise SystemExit(f"the gradients of {name} differ")
    own, *others = measure(works)
    listed = "".join(f", {name} {ms:.3f}" for name, ms in zip(peers, others, strict=True))
    ratio = f": {min(others) / own:.2f}× as fast" if others else ""
    print(f"  sLSTM training {own:9.3f}{listed}{ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench own-cells", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each line")
    parser.add_argument("--shapes", type=int, default=len(SHAPES), help="from the smallest on")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    parser.add_argument("--threads", type=int, default=1, help="and as many cores")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        # XLA starts a thread for each core that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    lf.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    peers = [name for name in options.peers if importlib.util.find_spec(name)]
    measure = functools.partial(least_times, seconds=options.seconds, clock=clock)
    for batch, steps, inputs, units in SHAPES[: options.shapes]:
        print(f"{batch} × {steps} steps, {inputs} inputs, {units} units (ms)")
        rng = np.random.default_rng(0)
        x, dy = (rng.standard_normal((batch, steps, n), np.float32) for n in (inputs, units))
        compare_lstms(x, dy, measure)
        race_slstm(x, dy, peers, measure)
