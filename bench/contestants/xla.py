"""JAX: `jit` over `lax.scan`, with the input product before the scan or inside it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench.cases.recurrent import Case, make_data, make_ends, make_weights, time_major
from bench.contestants import Variant, equations
from bench.contestants.xla_parts import part_variants as part_variants

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # Saves a thread hand-over a call.


def version() -> str:
    return jax.__version__


def _operations(case: Case, key: Any) -> equations.Operations:
    def mask(shape: tuple, rate: float) -> Any:
        nonlocal key
        key, fresh = jax.random.split(key)
        return jax.random.bernoulli(fresh, 1 - rate, shape).astype(case.dtype) / (1 - rate)

    return equations.Operations(
        sigmoid=jax.nn.sigmoid,
        log_sigmoid=jax.nn.log_sigmoid,
        tanh=jnp.tanh,
        exp=jnp.exp,
        maximum=jnp.maximum,
        split=partial(jnp.split, axis=-1),
        join=partial(jnp.concatenate, axis=-1),
        normalize=lambda sums, gain: jax.nn.standardize(sums, epsilon=1e-5) * gain,
        zeros=partial(jnp.zeros, dtype=case.dtype),
        mask=mask,
        scan=lambda step, state, x, reverse: jax.lax.scan(step, state, x, reverse=reverse),
    )


def variants(case: Case, threads: int) -> dict[str, Variant]:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    jax.clear_caches()
    data = make_data(case)
    weights = jax.device_put(equations.transposed(make_weights(case) | make_ends(case)))
    x = jax.device_put(time_major(data["x"]))

    def step(hoist: bool, weights: dict, x: Any, state: Any) -> Any:
        return equations.run(_operations(case, None), case, weights, x, state, hoist)[1]

    def infer(hoist: bool, weights: dict, x: Any, key: Any = None) -> Any:
        x = weights["embedding_weight"][x] if case.tokens else x
        y, finals = equations.run(_operations(case, key), case, weights, x, hoist=hoist)
        if case.pools:
            last = [state[0] for state in finals[-case.directions :]]
            pooled = {"last": last, "mean": [y.mean(0)], "max": [y.max(0)]}
            y = jnp.hstack([part for kind in case.pools for part in pooled[kind]])[None]
        return y @ weights["head_weight"] + weights["head_bias"] if case.outputs else y

    def train(hoist: bool, weights: dict, x: Any, dy: Any, key: Any) -> Any:
        y, backward = jax.vjp(partial(infer, hoist, key=key), weights, x)
        grads, dx = backward(dy)
        return y, None if case.tokens else dx, grads

    def compiled(function: Any, hoist: bool, *extra: Any) -> Any:
        return partial(jax.jit(partial(function, hoist)), weights, x, *jax.device_put(extra))

    if case.is_step:
        call = compiled(step, True, equations.state_rows(case, data))

        def finished_step() -> Any:
            state = call()
            state[0][0].block_until_ready()  # One program makes all the parts.
            return state

        return {"step": Variant(finished_step, partial(equations.state_results, case))}

    def variant(hoist: bool) -> Variant:
        if case.mode == "inference":
            call = compiled(infer, hoist)
            return Variant(lambda: call().block_until_ready(), equations.sequence_results)
        key = jax.random.key(0) if case.is_random else None
        call = compiled(train, hoist, time_major(data["dy"]), key)
        return Variant(
            lambda: jax.block_until_ready(call()), lambda out: equations.sequence_results(*out)
        )

    ways = {"hoisted": True, "folded": False} if case.shape.layers else {"jit": True}
    return {name: variant(hoist) for name, hoist in ways.items()}
