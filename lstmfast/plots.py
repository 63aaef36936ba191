"""Pictures of what a model does and of how it trained. Needs the `plot` extra (matplotlib).

Each function returns its figure, to be shown with `matplotlib.pyplot.show` or saved with `savefig`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .cells.frames import Frame, flattened
from .checks import Array, as_generator, as_numbers, check_count, is_ragged
from .extras import require
from .graph.batches import step_axes
from .layers import Layer, Masking, Sequential
from .layers.base import Seed, check_model
from .layers.stacks import Recurrent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["attention", "attribution", "gates", "gradient_sizes", "gradients", "history"]

_GATES = {"i": "input", "f": "forget", "o": "output", "r": "reset", "z": "update"}
_VALUES = {"g": "candidate", "n": "candidate", "c": "cell state", "h": "output"}


def gates(model: Layer, x: Any, *, index: int = -1, resets: Any = None) -> Figure:
    """A heat map of units against time for each gate and state of a recurrent layer.

    `x` is one sequence: (time, features), frames or (time,) tokens. `index` counts through the
    model's recurrent levels and directions, in the order of their states.

    >>> from lstmfast import LSTM
    >>> figure = gates(LSTM(3, 8), np.ones((20, 3)))
    """
    leaves, x = _leaves(model), as_numbers("x", x)
    if x.ndim != 1 + len(step_axes(model)) or not len(x):
        shape = str(("time", *step_axes(model))).replace("'", "")
        raise ValueError(f"x must be one sequence of shape {shape}, got {x.shape}")
    traces: list[dict[str, Array]] = []
    for layer in leaves:
        if isinstance(layer, Recurrent):
            trace = layer.trace(x, resets=resets)
            trace = {k: flattened(v, layer.output_shape) for k, v in trace.items()}
            levels = layer.num_layers * (1 + layer.bidirectional)
            traces += [{k: v[row] for k, v in trace.items()} for row in range(levels)]
        if layer.pools:
            break
        _refuse_masked(layer, x)
        x = layer(x, resets=resets)[0]
    if not traces:
        raise ValueError(f"model must have a recurrent layer, got {model!r}")
    trace = traces[check_count("index", index, -len(traces), len(traces) - 1)]

    figure, panels = _panels(len(trace), height=1.2)
    for axes, (name, values) in zip(panels, trace.items(), strict=True):
        largest = np.abs(values[np.isfinite(values)]).max(initial=1)
        if name in _GATES:
            label, colours, lowest = f"{_GATES[name]} gate", "viridis", 0
        else:
            label, colours, lowest = _VALUES.get(name, "state"), "RdBu_r", -largest
        image = axes.imshow(values.T, cmap=colours, vmin=lowest, vmax=largest, aspect="auto")
        figure.colorbar(image, ax=axes, pad=0.01, aspect=8)
        axes.set_title(f"{label} {name}", loc="left", fontsize="medium", pad=3)
        axes.set_ylabel("unit")
        axes.locator_params(integer=True, min_n_ticks=1)
    panels[-1].set_xlabel("step")
    return figure


def gradient_sizes(model: Layer, x: Any, *, seed: Seed = 0) -> Array:
    """How strongly the last output depends on the input 0, 1, 2... steps before it.

    Gives (time,): the root mean square, over the batch, of the norm of the gradient that reaches
    each step's input (its embedding, for tokens) from a random unit vector at the last output.
    `x` is one sequence or a batch of equal lengths. Dropout applies, as it does in training.

    >>> from lstmfast import RNN
    >>> sizes = gradient_sizes(RNN(3, 8, seed=0), np.ones((4, 50, 3)))
    >>> bool(sizes[49] < 1e-6 * sizes[0])
    True
    """
    leaves, rng = _leaves(model), as_generator("seed", seed)
    if is_ragged(x):
        raise ValueError("x must hold sequences of one length, got several lengths")
    if not model.uses_time:
        raise ValueError(f"model must look along time, got {model!r}")
    if not (given := as_numbers("x", x)).size:
        raise ValueError(f"x must have at least one step, got shape {given.shape}")
    backwards = []
    for layer in leaves:
        _refuse_masked(layer, x)
        x, _, backward = layer.forward(x, rng=rng)
        backwards += [] if layer.takes_tokens else [backward]

    def by_time(array: Array, frame: Frame) -> Array:
        array = flattened(array, frame)
        return array.swapaxes(0, 1) if array.ndim == 3 and model.batch_first else array

    gradient: Any = np.zeros(x.shape, x.dtype)
    frame = model.output_shape
    last = flattened(gradient, frame) if model.pools else by_time(gradient, frame)[-1]
    last[...] = rng.standard_normal(last.shape)
    last /= np.linalg.norm(last, axis=-1, keepdims=True)
    for backward in reversed(backwards):
        gradient = backward(gradient)[0]
    squares = np.square(by_time(gradient, model.input_shape), dtype=np.float64).sum(axis=-1)
    sizes: Array = np.sqrt(squares.reshape(len(squares), -1).mean(axis=1))
    return sizes[::-1]


def gradients(
    models: Layer | Mapping[str, Layer], x: Any, *, seed: Seed = 0, axes: Axes | None = None
) -> Figure:
    """`gradient_sizes` against distance, for a model or for several by their labels.

    A line ends where the gradient has vanished below the smallest number of the model's dtype.

    >>> from lstmfast import LSTM, RNN
    >>> figure = gradients({"LSTM": LSTM(3, 8), "RNN": RNN(3, 8)}, np.ones((4, 50, 3)))
    """
    labelled = models if isinstance(models, Mapping) else {type(models).__name__: models}
    lines = {label: gradient_sizes(model, x, seed=seed) for label, model in labelled.items()}
    if not lines:
        raise ValueError("models must hold at least one model, got none")
    axes = axes or _panels(1, height=3.5)[1][0]
    for label, sizes in lines.items():
        axes.semilogy(np.where(sizes > 0, sizes, np.nan), label=label)
    axes.set(xlabel="steps before the last output", ylabel="size of the gradient")
    axes.legend()
    figure: Any = axes.figure
    return figure  # type: ignore[no-any-return]


def history(record: Mapping[str, Any]) -> Figure:
    """What `fit` returned, against the epoch: a panel for each quantity but the seconds.

    >>> figure = history({"loss": [0.9, 0.5, 0.4], "val_loss": [0.8, 0.6, 0.7]})
    """
    if not isinstance(record, Mapping):
        raise TypeError(f"record must map names to a value for each epoch, got {record!r:.60}")
    groups: dict[str, dict[str, Array]] = {}
    for name, given in record.items():
        values = as_numbers(f"record[{name!r}]", given)
        if values.ndim != 1:
            raise ValueError(f"record[{name!r}] must have shape (epochs,), got {values.shape}")
        if len(values) and name != "seconds":
            label = "validation" if name.startswith("val_") else "training"
            groups.setdefault(name.removeprefix("val_"), {})[label] = values
    if not groups:
        raise ValueError("record must hold at least one epoch, got none")

    figure, panels = _panels(len(groups), height=2.2)
    for axes, (name, lines) in zip(panels, groups.items(), strict=True):
        for label, values in lines.items():
            axes.plot(np.arange(1, len(values) + 1), values, marker=".", label=label)
        shown = np.concatenate(list(lines.values()))
        if shown.min() > 0 and shown.max() > 20 * shown.min():
            axes.set_yscale("log")
        axes.set_ylabel(name)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if "validation" in lines:
            axes.legend()
    panels[-1].set_xlabel("epoch")
    return figure


def attention(
    weights: Any, inputs: Iterable[object] | None = None, outputs: Iterable[object] | None = None
) -> Figure:
    """A heat map of one sequence's (outputs, inputs) weights, from `Seq2Seq.attention_weights`.

    `inputs` and `outputs` name the steps. A last row without a name is the end token's.

    >>> figure = attention([[0.9, 0.1], [0.2, 0.8], [0.0, 1.0]], "at", ["AE", "T"])
    """
    weights = as_numbers("weights", weights)
    if weights.ndim != 2 or not weights.size:
        raise ValueError(f"weights must be one sequence's (outputs, inputs), got {weights.shape}")
    rows, columns = (
        [*map(str, names)] if names is not None else None for names in (outputs, inputs)
    )
    if rows is not None and len(rows) == len(weights) - 1:
        rows.append("(end)")
    for name, names, count in zip(
        ("outputs", "inputs"), (rows, columns), weights.shape, strict=True
    ):
        if names is not None and len(names) != count:
            raise ValueError(f"{name} must name the {count} steps of weights, got {len(names)}")

    figure, (axes,) = _panels(1, height=4)
    image = axes.imshow(weights, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, ax=axes, pad=0.01, label="weight")
    axes.set(xlabel="input", ylabel="output")
    axes.locator_params(integer=True, min_n_ticks=1)
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        if names is not None:
            axis.set_ticks(range(len(names)), names, parse_math=False)
    return figure


def attribution(explained: Any, *, most: int = 20) -> Figure:
    """One item of an estimator's `attribute`: a heat map of channels against steps, with the sum
    for each step below it and for each channel beside it. Red raises the prediction.

    Beyond `most` channels, those that matter least share the last row.

    >>> from lstmfast.estimators import LSTMRegressor
    >>> X = np.random.default_rng(0).standard_normal((20, 8, 3))
    >>> figure = attribution(LSTMRegressor(epochs=2).fit(X, X[:, -1, 0]).attribute(X[:1])[0])
    """
    if not hasattr(explained, "channels"):
        raise TypeError(
            f"explained must be one item of what attribute returns, got {type(explained).__name__}"
        )
    values, names = explained.values.T, [*map(str, explained.channels)]
    if len(names) > check_count("most", most, 2):
        order = np.argsort(-np.abs(values).sum(axis=1), kind="stable")
        kept, others = order[: most - 1], order[most - 1 :]
        values = np.vstack([values[kept], values[others].sum(axis=0)])
        names = [*[names[index] for index in kept], f"{len(others)} others"]

    require("matplotlib", "plot", "lstmfast.plots")
    from matplotlib import pyplot

    height = 0.5 + 0.22 * len(names)
    figure, ((heat, by_channel), (by_step, corner)) = pyplot.subplots(
        2, 2, sharex="col", figsize=(8, height + 2.2), layout="constrained",
        width_ratios=(5, 1), height_ratios=(height, 1),
    )  # fmt: skip
    largest = np.abs(values).max() or 1
    image = heat.imshow(values, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto")
    heat.set_yticks(range(len(names)), names, parse_math=False)
    heat.set_title(
        f"target {explained.target}: {explained.prediction:.4g}, from a baseline of "
        f"{explained.baseline:.4g}",
        loc="left", parse_math=False,
    )  # fmt: skip
    for draw, sums in ((by_channel.barh, values.sum(axis=1)), (by_step.bar, values.sum(axis=0))):
        draw(range(len(sums)), sums, color=np.where(sums > 0, "tab:red", "tab:blue"))
    by_channel.set(ylim=heat.get_ylim(), yticks=[])
    by_channel.xaxis.set_tick_params(labelbottom=True)
    corner.set_axis_off()
    scale = corner.inset_axes((0, 0.3, 1, 0.15))
    figure.colorbar(image, cax=scale, location="bottom", ticks=[-largest, largest], format="%.2g")
    # A short text shows every word.
    count = len(explained.steps)
    places = range(0, count, -(-count // (40 if isinstance(explained.steps, list) else 8)))
    labels = [str(explained.steps[place]).removesuffix(" 00:00:00") for place in places]
    slant = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 5 else {}
    by_step.set_xticks(places, labels, parse_math=False, **slant)
    by_step.set(xlim=(-0.5, count - 0.5), ylabel="sum")
    return figure


def _leaves(model: Layer) -> list[Layer]:
    check_model(model)
    if model.takes_targets:
        raise TypeError("model must have one input, got a Seq2Seq: plot its `encoder`")
    model = model.untied() if isinstance(model, Sequential) else model
    return [layer for _, layer in model._leaves()]


def _refuse_masked(layer: Layer, x: Any) -> None:
    """Layers run one by one here, so a mask would not reach the next."""
    if isinstance(layer, Masking):
        masked = as_numbers("x", x) == layer.config()["value"]
        if (masked if layer.takes_tokens else masked.all(axis=-1)).any():
            raise ValueError(f"x must have no step that {layer!r} skips; leave those out")


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    require("matplotlib", "plot", "lstmfast.plots")
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(
        count, sharex=True, squeeze=False, figsize=(7, 0.5 + count * height), layout="constrained"
    )
    return figure, list(grid[:, 0])
