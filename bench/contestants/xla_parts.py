"""Losses, layers without a state and a CRF, each as one program under `jax.jit`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench.cases.parts import DROPOUT, QUANTILE, PartCase
from bench.contestants import Variant, numbered


def _picked(x: Any, labels: Any) -> Any:
    return jnp.take_along_axis(x, labels[..., None], 2)[..., 0]


def _log_partition(x: Any, transitions: Any) -> Any:
    """The forward algorithm on rescaled probabilities, so that a step is one matrix product."""
    factors, tops = jnp.exp(transitions), jax.lax.stop_gradient(x.max(2, keepdims=True))

    def step(prior: Any, likelihood: Any) -> tuple:
        joint = prior * likelihood
        total = joint.sum(1, keepdims=True)
        return (joint / total) @ factors, total

    _, totals = jax.lax.scan(step, jnp.ones_like(x[:, 0]), jnp.exp(x - tops).swapaxes(0, 1))
    return jnp.log(totals).sum() + tops.sum()


def _crf_loss(x: Any, transitions: Any, y: Any) -> Any:
    gold = _picked(x, y).sum() + transitions[y[:, :-1], y[:, 1:]].sum()
    return (_log_partition(x, transitions) - gold) / y.size


def _viterbi(x: Any, transitions: Any) -> Any:
    def forward(best: Any, scores: Any) -> tuple:
        return (best[..., None] + transitions).max(1) + scores, best

    def back(tags: Any, best: Any) -> tuple:
        return ((best + transitions.T[tags]).argmax(1),) * 2

    final, bests = jax.lax.scan(forward, x[:, 0], x[:, 1:].swapaxes(0, 1))
    _, path = jax.lax.scan(back, final.argmax(1), bests, reverse=True)
    return jnp.vstack([path, final.argmax(1)]).T


def _huber(x: Any, y: Any) -> Any:
    return jnp.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5).mean()


def _dropout(x: Any, key: Any) -> Any:
    return x * jax.random.bernoulli(key, 1 - DROPOUT, x.shape) / (1 - DROPOUT)


_LOSSES = {
    "mse": lambda x, y: ((x - y) ** 2).mean(),
    "mae": lambda x, y: abs(x - y).mean(),
    "huber": _huber,
    "quantile": lambda x, y: ((y - x) * (QUANTILE - (y < x))).mean(),
    "binary_cross_entropy": lambda x, y: (jax.nn.softplus(x) - x * y).mean(),
    "cross_entropy": lambda x, y: (jax.nn.logsumexp(x, 2) - _picked(x, y)).mean(),
    "crf loss": _crf_loss,
}
_LAYERS = {
    "softmax": jax.nn.softmax,
    "tanh": jnp.tanh,
    "attention pool": lambda x, query: jnp.einsum("bt,btw->bw", jax.nn.softmax(x @ query), x),
}
_DECODERS = {"crf decode": _viterbi, "crf marginals": jax.grad(_log_partition)}


def _program(name: str, key: Any, x: Any, y: Any, *weights: Any) -> tuple:
    if name in _DECODERS:
        return (_DECODERS[name](x, *weights),)
    if name in _LOSSES:
        output, backward = jax.vjp(partial(_LOSSES[name], y=y), x, *weights)
        return output, *backward(1.0)
    layers = _LAYERS | {"dropout": partial(_dropout, key=key)}
    output, backward = jax.vjp(layers[name], x, *weights)
    return output, *backward(y)


def part_variants(case: PartCase, threads: int) -> dict[str, Variant]:
    jax.config.update("jax_enable_x64", False)
    arguments = jax.random.key(0), *jax.device_put([*case.data().values()])
    call = partial(jax.jit(partial(_program, case.name)), *arguments)
    return {"jit": Variant(lambda: jax.block_until_ready(call()), numbered)}
