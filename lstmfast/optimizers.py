"""Optimisers, with PyTorch's update rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _optimizers
from .checks import Array, as_floats, check_count, check_flag, check_number, check_shape
from .graph.sparse import TableVersions, rows_in_use
from .layers import Embedding, Layer
from .layers.base import check_model

Rate: TypeAlias = float | Callable[[int], float]


class Rule(NamedTuple):
    kind: int
    # How many running averages each weight has.
    moments: int
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    decoupled: bool = False


class Optimizer:
    """What SGD and Adam share.

    lr: a number, or a function of the updates made so far (see `lstmfast.schedules`). It may be
        assigned between steps. `lr_scale` multiplies it, and starts at 1.
    clip_norm: scales the gradients down so that their joint norm is at most this.
    clip_value: then clamps each element to ± this.

    `steps` counts the updates, and `grad_norm` is the last one's norm before clipping.
    """

    _untrained: frozenset[str] = frozenset()

    def __init__(
        self,
        model: Layer,
        lr: Rate,
        rule: Rule,
        weight_decay: float,
        clip_norm: float | None,
        clip_value: float | None,
        **config: Any,
    ) -> None:
        check_model(model)
        if model.dtype is None:
            raise ValueError(f"model must have weights to train, got {model!r}")
        model._refuse_if_quantized("be trained")
        self.model, self._rule, self._config = model, rule, config
        self.lr = lr if callable(lr) else check_number("lr", lr, minimum=0)
        self.weight_decay = check_number("weight_decay", weight_decay, minimum=0)
        self.clip_norm = _check_limit("clip_norm", clip_norm)
        self.clip_value = _check_limit("clip_value", clip_value)
        self.lr_scale, self.steps, self.grad_norm = 1.0, 0, 0.0
        self._largest = math.sqrt(np.finfo(model.dtype).max) / 2
        # Only for the weights that have had a gradient.
        self._moments: dict[str, Array] = {}
        self._counts: dict[str, int] = {}
        self._untrained = frozenset(model._untrained())
        self._sparse = {
            f"{prefix}weight": TableVersions()
            for prefix, leaf in model._leaves()
            if isinstance(leaf, Embedding) and leaf.sparse
        }

    @property
    def current_lr(self) -> float:
        """The rate of the next update."""
        rate = self.lr(self.steps) if callable(self.lr) else self.lr
        if type(rate) is not float or not 0 <= rate < math.inf:
            rate = check_number(f"lr at step {self.steps}", rate, minimum=0)
        return rate * self.lr_scale

    def step(self, grads: Mapping[str, Any]) -> None:
        """Update the weights that `grads` names, and leave the others alone.

        A gradient that is not finite raises FloatingPointError, and nothing changes. A weight of
        -inf, such as a transition that a `CRF` bans, stays as it is. So do running statistics.
        """
        if self._untrained and isinstance(grads, Mapping):
            grads = {name: own for name, own in grads.items() if name not in self._untrained}
        weights = self.model._named_weights()
        gradients, parts, rows = self._read(grads, weights)
        rule, rate = self._rule, self.current_lr
        decay = (0.0, 1 - rate * self.weight_decay) if rule.decoupled else (self.weight_decay, 1.0)
        counts = {name: self._counts.get(name, 0) + 1 for name in grads}
        for name in grads.keys() - self._moments.keys():
            self._moments[name] = _optimizers.zero_moments(rule.moments, weights[name])
        steps = self.steps + 1
        moments = self._moments
        if rows:
            moments = moments | {name: moments[name].take(rows[name], 1) for name in rows}
        results: list[Any] = []

        def commit() -> None:
            norm, updated = results
            new = dict(zip(grads, updated, strict=True))
            for name, own in rows.items():
                self._moments[name][:, own] = moments[name]
                new[name] = self._sparse[name].changed(weights[name], own, new[name])
            self.model._adopt(new)
            self._counts.update(counts)
            self.steps, self.grad_norm = steps, norm

        try:
            _optimizers.update(
                gradients, parts, tuple(map(moments.__getitem__, grads)), tuple(counts.values()),
                results, rule.kind, rate, *decay, rule.beta1, rule.beta2, rule.epsilon,
                self.clip_norm or math.inf, self.clip_value or math.inf, self._largest,
            )  # fmt: skip
            if not results:
                raise FloatingPointError(_blame(dict(zip(grads, gradients, strict=True))))
            commit()
        except BaseException:
            # Ctrl-C came after the moments had moved, so the weights must follow them.
            if results:
                commit()
            raise

    def config(self) -> dict[str, Any]:
        """The arguments, besides the model, that build an optimiser like this one."""
        shared = ("weight_decay", "clip_norm", "clip_value")
        return {"lr": self.lr, **self._config, **{name: getattr(self, name) for name in shared}}

    def state(self) -> dict[str, Any]:
        """A copy of all that training changes, besides the weights, as plain values and arrays."""
        return {
            "steps": self.steps,
            "lr": None if callable(self.lr) else self.lr,
            "lr_scale": self.lr_scale,
            "counts": dict(self._counts),
            "moments": {name: self._moments[name].copy() for name in self._counts},
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state` of an optimiser of this kind on a model of this shape."""
        weights, moments = self.model.parameters(), {}
        _check_names("state", state["moments"], weights)
        for name, given in state["moments"].items():
            label, shape = f"the moments of {name}", (self._rule.moments, *weights[name].shape)
            moments[name] = check_shape(label, as_floats(label, given, self.model.dtype), shape)
        counts = {name: check_count(name, state["counts"][name], 0, 2**62) for name in moments}
        steps = check_count("steps", state["steps"], 0, 2**62)
        lr = self.lr if state["lr"] is None else check_number("lr", state["lr"], minimum=0)
        self.lr_scale = check_number("lr_scale", state["lr_scale"], minimum=0)
        self.steps, self.lr = steps, lr
        self._moments = {name: array.copy() for name, array in moments.items()}
        self._counts = counts

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickled arrays can be read-only maps of a file, and these are written in place.
        vars(self).update(state, _moments={k: v.copy() for k, v in state["_moments"].items()})
        self._counts = dict(self._counts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.config().items())})"

    def _read(
        self, grads: Mapping[str, Any], weights: dict[str, Array]
    ) -> tuple[tuple[Array, ...], tuple[Array, ...], dict[str, Array]]:
        """The gradients, the weights that they move, and which rows those are in sparse tables."""
        if type(grads) is not dict and not isinstance(grads, Mapping):
            raise TypeError(f"grads must map names to arrays, got {type(grads).__name__}")
        if not grads:
            raise ValueError("grads must hold at least one gradient, got none")
        _check_names("grads", grads, weights)
        given, likes = tuple(grads.values()), tuple(map(weights.__getitem__, grads))
        if not self._sparse and _optimizers.are_like(given, likes):
            return given, likes, {}
        gradients, parts, rows = [], [], {}
        for name, gradient, like in zip(grads, given, likes, strict=True):
            label = f"grads[{name!r}]"
            if name in self._sparse:
                rows[name], gradient = rows_in_use(label, gradient, like)
                like = like[rows[name]]
            gradient = check_shape(label, as_floats(label, gradient, like.dtype), like.shape)
            gradients.append(np.ascontiguousarray(gradient))
            parts.append(like)
        return tuple(gradients), tuple(parts), rows


class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum. See `Optimizer` for the shared options.

    >>> from lstmfast import Dense
    >>> model = Dense(1, 1, bias=False, parameters={"weight": [[1.0]]})
    >>> SGD(model, lr=0.25).step({"weight": [[2.0]]})
    >>> model.parameters()["weight"]
    array([[0.5]], dtype=float32)
    """

    def __init__(
        self,
        model: Layer,
        lr: Rate = 0.01,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        momentum = check_number("momentum", momentum, minimum=0, below=1)
        nesterov = check_flag("nesterov", nesterov)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0, got 0")
        rule = Rule(_optimizers.DESCENT, 0)
        if momentum:
            rule = Rule(_optimizers.NESTEROV if nesterov else _optimizers.MOMENTUM, 1, momentum)
        super().__init__(
            model, lr, rule, weight_decay, clip_norm, clip_value,
            momentum=momentum, nesterov=nesterov,
        )  # fmt: skip


class Adam(Optimizer):
    """Adam. With `decoupled`, weight decay shrinks the weights directly, which is AdamW.

    See `Optimizer` for the shared options.

    >>> from lstmfast import Dense
    >>> model = Dense(1, 1, bias=False, parameters={"weight": [[1.0]]})
    >>> Adam(model, lr=0.25).step({"weight": [[2.0]]})
    >>> model.parameters()["weight"].round(4)
    array([[0.75]], dtype=float32)
    """

    def __init__(
        self,
        model: Layer,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
        first, second = (check_number("betas", beta, minimum=0, below=1) for beta in betas)
        # A smaller one would vanish in float32, and a zero gradient would give 0 / 0.
        eps = check_number("eps", eps, minimum=1e-30)
        rule = Rule(_optimizers.ADAM, 2, first, second, eps, check_flag("decoupled", decoupled))
        super().__init__(
            model, lr, rule, weight_decay, clip_norm, clip_value,
            betas=(first, second), eps=eps, decoupled=rule.decoupled,
        )  # fmt: skip


def _check_limit(name: str, value: float | None) -> float | None:
    return None if value is None else check_number(name, value, above=0)


def _check_names(argument: str, given: Mapping[str, Any], weights: dict[str, Array]) -> None:
    if not given.keys() <= weights.keys():
        raise ValueError(
            f"{argument} must name the model's parameters, {list(weights)}, "
            f"got {[name for name in given if name not in weights]}"
        )


def _blame(grads: dict[str, Array]) -> str:
    if names := [name for name, gradient in grads.items() if not np.isfinite(gradient).all()]:
        return f"the gradient of {', '.join(names)} is not finite; the weights were not updated"
    norm = _optimizers.norm(tuple(grads.values()))
    return (
        f"the gradient's norm is {norm:.3g}, which would overflow; the weights were not updated. "
        "Set clip_norm, or lower lr"
    )
