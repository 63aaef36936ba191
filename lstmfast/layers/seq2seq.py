"""An encoder and a decoder, with attention between them.

With m the encoder's outputs, h the decoder's and a the attention weights, the logits are
output(tanh(mix(h) + Σ a · value(m))). Projecting m before the sum costs one product for each source
step in place of one for each hypothesis, and h never depends on a, so the decoder runs on its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import losses
from ..cells.levels import precisions_for
from ..checks import (
    Array,
    Arrays,
    as_flags,
    as_generator,
    as_integers,
    as_lengths,
    check_choice,
    check_count,
    check_number,
    check_shape,
    check_tokens,
    is_ragged,
    live_steps,
    pad,
    pad_targets,
)
from ..graph import steps
from ..graph.axes import Extent, Rows
from ..graph.batches import Batch, Layout, read_batch, read_checkpoint, read_precision
from ..graph.models import Backward
from ..graph.moves import concat, sliced
from ..graph.primitives import apply
from ..graph.scopes import Scope
from ..graph.search import Decoded, decode, read_beam
from ..graph.states import Declaration
from ..graph.streams import Stream
from ..graph.values import Value
from ..graph.weights import Vector
from .base import Layer, LossFunction, Seed, State
from .dropout import Dropout
from .embedding import Embedding
from .pointwise import Activation, Dense
from .stacks import Recurrent

ATTENTIONS = ("additive", "dot", "bilinear", None)


class Seq2Seq(Layer):
    """Turns a sequence of tokens or frames into a sequence of tokens, of another length.

    encoder: any batch-first model that gives features for each step. Its first and last outputs
        set the decoder's first state.
    decoder: an LSTM, GRU or RNN that runs forward. It reads an embedding of the token before.
    num_tokens: targets are ids below this. The id `num_tokens` is the model's own `end_token`.
    attention: how the decoder's output h scores the encoder's output m: "dot" is h · m, "bilinear"
        h · W m, and "additive" v · tanh(U h + W m + b), `attention_size` wide. None uses only the
        first state.
    dropout: the rate on the encoder's outputs and before the logits.
    seed: of the weights that are neither the encoder's nor the decoder's.

    >>> from lstmfast import LSTM, Sequential
    >>> encoder = Sequential(Embedding(26, 8), LSTM(8, 16, bidirectional=True))
    >>> model = Seq2Seq(encoder, LSTM(8, 32), num_tokens=40)
    >>> model([[2, 0, 19], [0, 19]], targets=[[7, 1], [1]])[0].shape
    (2, 3, 41)
    >>> len(model.decode([[2, 0, 19], [0, 19]], max_length=10, beam_width=4).tokens)
    2
    """

    uses_time = takes_targets = True
    dtype: np.dtype[Any]

    def __init__(
        self,
        encoder: Layer,
        decoder: Recurrent,
        num_tokens: int,
        *,
        attention: str | None = "additive",
        attention_size: int | None = None,
        dropout: float = 0.0,
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        memory = _check_halves(encoder, decoder)
        hidden = decoder.output_size
        if attention_size is not None:
            attention_size = check_count("attention_size", attention_size)
        super().__init__(
            encoder=encoder,
            decoder=decoder,
            num_tokens=check_count("num_tokens", num_tokens),
            attention=check_choice("attention", attention, ATTENTIONS),
            attention_size=attention_size,
            dropout=check_number("dropout", dropout, minimum=0, below=1),
        )
        if attention_size and attention != "additive":
            raise ValueError(f'attention_size needs attention="additive", got {attention!r}')
        if attention == "dot" and memory != hidden:
            raise ValueError(
                f'attention="dot" needs an encoder as wide as the decoder, {hidden}, got {memory}; '
                '"bilinear" takes any widths'
            )
        self.encoder, self.decoder, self.attention = encoder, decoder, attention
        self.dtype, self.end_token = decoder.dtype, int(num_tokens)
        self.input_size, self.takes_tokens = encoder.input_size, encoder.takes_tokens
        self.input_shape, self.output_size = encoder.input_shape, self.end_token + 1

        # Inputs, outputs and bias of each Dense part.
        sizes = {"bridge": (2 * memory, decoder.num_layers * sum(decoder._state_sizes), True)}
        if attention == "additive":
            size = attention_size or hidden
            sizes |= {"key": (memory, size, True), "query": (hidden, size, False)}
            sizes["score"] = (size, 1, False)
        elif attention == "bilinear":
            sizes["key"] = (memory, hidden, False)
        if attention:
            sizes["value"] = (memory, hidden, False)
        sizes |= {"mix": (hidden, hidden, True), "output": (hidden, self.output_size, True)}
        self._parts = self._own_parts(sizes, as_generator("seed", seed), parameters)

    def _own_parts(
        self,
        sizes: dict[str, tuple[int, int, bool]],
        rng: np.random.Generator,
        parameters: Mapping[str, Any] | None,
    ) -> dict[str, Layer]:
        table = (self.end_token + 1, self.decoder.input_size)
        if parameters is not None:
            shapes: dict[str, tuple[int, ...]] = {"embedding_weight": table}
            for part, (inputs, outputs, bias) in sizes.items():
                shapes[f"{part}_weight"] = (outputs, inputs)
                shapes |= {f"{part}_bias": (outputs,)} if bias else {}
            precisions = precisions_for(shapes, self.decoder.quantized, parameters)
            precisions.pop("embedding_weight", None)
            parameters = self._copies(parameters, shapes, precisions)

        def options(part: str) -> dict[str, Any]:
            given = parameters and {
                name.removeprefix(f"{part}_"): array
                for name, array in parameters.items()
                if name.startswith(f"{part}_")
            }
            return {"dtype": self.dtype, "seed": rng, "parameters": given}

        parts: dict[str, Layer] = {"embedding": Embedding(*table, **options("embedding"))}
        like_decoder: dict[str, Any] = {
            "backend": self.decoder.backend,
            "quantized": self.decoder.quantized,
        }
        for part, (inputs, outputs, bias) in sizes.items():
            parts[part] = Dense(inputs, outputs, bias=bias, **like_decoder, **options(part))
        rate = self._config["dropout"]
        parts["tanh"] = Activation("tanh")
        return parts | ({"memory": Dropout(rate), "drop": Dropout(rate)} if rate else {})

    def __call__(  # type: ignore[override]
        self,
        x: Any,
        state: State = None,
        lengths: Any = None,
        *,
        resets: Any = None,
        targets: Any = None,
        target_lengths: Any = None,
        mask: Any = None,
    ) -> tuple[Array, State]:
        """Teacher forcing: (batch, longest + 1, num_tokens + 1) logits of `labels`, and None.

        `targets` is a list of sequences of ids, or (batch, longest) with `target_lengths`. `mask`
        has a flag for each step of `x`, and attention sees only the steps where it is set.
        """
        _refuse(state=state, resets=resets)
        given, batch, layout = self._read(x, lengths, mask, targets, target_lengths)
        return self._infer(given, None, batch, layout)[0], None

    def forward(
        self,
        x: Any,
        state: State = None,
        lengths: Any = None,
        rng: Seed = None,
        *,
        resets: Any = None,
        truncate: int | None = None,
        checkpoint: bool | int = False,
        precision: str | None = None,
        targets: Any = None,
        target_lengths: Any = None,
        mask: Any = None,
    ) -> tuple[Array, State, Backward]:
        """As a call, but with dropout, and also returns the backward function."""
        self._refuse_if_quantized("be trained")
        _refuse(state=state, resets=resets, truncate=truncate)
        checkpoint, is_mixed = read_checkpoint(checkpoint), read_precision(precision, self.dtype)
        given, batch, layout = self._read(x, lengths, mask, targets, target_lengths)
        batch = batch._replace(checkpoint=checkpoint, is_mixed=is_mixed)
        logits, _, with_state = self._train(given, None, batch, layout, rng)

        def backward(
            dy: Any,
            dstate: State = None,
            input_grad: bool = True,
            *,
            frozen: Any = (),
            state_grad: bool = True,
        ) -> tuple[Array | None, State, Arrays]:
            _refuse(dstate=dstate)
            return with_state(dy, None, input_grad, frozen=frozen, state_grad=False)

        return logits, None, backward

    def labels(self, targets: Any, target_lengths: Any = None) -> tuple[Array, Array]:
        """What the logits predict, and its lengths: each target followed by `end_token`.

        The loss is `cross_entropy(logits, *model.labels(targets))`.
        """
        if targets is None:
            raise TypeError("targets must be given to a Seq2Seq; `decode` finds them instead")
        targets, target_lengths = pad_targets(targets, target_lengths)
        given = as_integers("targets", targets)
        if given.ndim not in (1, 2):
            raise ValueError(f"targets must have shape (batch, time) or (time,), got {given.shape}")
        tokens = np.atleast_2d(given)
        size, steps = tokens.shape
        counts = np.full(size, steps, np.intp)
        if target_lengths is not None:
            counts = as_lengths(target_lengths, size, steps, "target_lengths")
        labels = np.full((size, steps + 1), self.end_token, np.intp)
        check_tokens("targets", tokens, self.end_token, counts)
        np.copyto(labels[:, :-1], tokens, where=live_steps(counts, steps))
        return labels, counts + 1

    def attention_weights(
        self,
        x: Any,
        targets: Any,
        lengths: Any = None,
        target_lengths: Any = None,
        *,
        mask: Any = None,
    ) -> Array:
        """(batch, longest + 1, time): how much each label draws on each step of `x`."""
        if self.attention is None:
            raise ValueError("attention_weights needs a model with attention, and this has none")
        given, batch, layout = self._read(x, lengths, mask, targets, target_lengths)
        graph = self._graph_for(given, batch)
        values = self._values(graph, self._snapshot(), given, None, False)
        graph.infer(values, batch, "attention")
        return layout.to_caller(values[graph.scope.named["attention"][0]])

    def decode(
        self,
        x: Any,
        lengths: Any = None,
        *,
        max_length: int,
        beam_width: int = 1,
        length_penalty: float = 0.0,
        n_best: int | None = None,
        mask: Any = None,
    ) -> Decoded:
        """The best output for each sequence by beam search, which at a width of 1 is greedy.

        `tokens` is a list of arrays of at most `max_length` ids, without `end_token`. A score is
        the log-probability of the n tokens and the end, over (n + 1) ** `length_penalty`. With
        `n_best`, each sequence has a list of up to that many outputs, and an array of scores.
        For one sequence, the batch's level is left out. NaN input gives no tokens and a NaN score.
        """
        beam = read_beam(max_length, beam_width, length_penalty, n_best)
        return decode(self, *self._read_source(x, lengths, mask), beam)

    def stream(self, state: State = None) -> Stream:
        raise ValueError("a Seq2Seq cannot stream: it reads its whole input first; use `decode`")

    def _children(self) -> dict[str, Layer]:
        return {"encoder": self.encoder, "decoder": self.decoder} | self._parts

    def _leaves(self) -> Sequence[tuple[str, Layer]]:
        parts = {f"{part}_": layer for part, layer in self._parts.items()}
        # In the order that gives each dropout its position.
        early = {name: parts.pop(name) for name in ("tanh_", "drop_") if name in parts}
        return [
            *((f"encoder.{prefix}", leaf) for prefix, leaf in self.encoder._leaves()),
            ("embedding_", parts.pop("embedding_")),
            ("decoder.", self.decoder),
            *(early | parts).items(),
        ]

    def _declare_state(self) -> Declaration:
        """Callers see none: the encoder starts from zeros, and the decoder from the encoder."""
        return self.encoder._declare_state()

    def _compose(self, x: Value, scope: Scope, prefix: str = "") -> Value:
        def through(part: str, x: Value) -> Value:
            """A part that this model lacks hands its input on."""
            return self._parts[part]._compose(x, scope, f"{part}_") if part in self._parts else x

        memory = through("memory", self.encoder._compose(x, scope, "encoder."))
        live, scope.mask = scope.mask.live if scope.mask else None, None
        ends = concat([steps.end(which, memory, live) for which in ("first", "last")], 0)
        bridged, end = through("bridge", steps.computed(ends)), 0
        levels = [
            [
                steps.computed(sliced(bridged, {0: slice(end, end := end + size)}))
                for size in self.decoder._state_sizes
            ]
            for _ in range(self.decoder.num_layers)
        ]
        scope.states.extend(map(list, zip(*levels, strict=True)))
        initial, tokens = [h for array in scope.states for h in array], scope.inputs["tokens"]
        h = self.decoder._compose(through("embedding", tokens), scope, "decoder.")
        mixed, encoded = through("mix", h), []
        if self.attention:
            keys, values = through("key", memory), through("value", memory)
            visible = scope.inputs.get("visible", live)
            if live and "visible" in scope.inputs:
                visible = steps.computed(apply("minimum", scope.inputs["visible"], live))
            score = None
            if self.attention == "additive":
                scope.enter("score_")
                score = Vector(scope.owner, "weight", (1, keys.size))
            node = steps.attend(
                keys, visible, score, values=values, queries=through("query", h), start=mixed
            )
            mixed, encoded = node.output, [*filter(None, (keys, values, visible))]
            scope.named["attention"] = [*filter(None, [node.tape])]
        logits = through("output", through("drop", through("tanh", mixed)))
        scope.named["encoded"] = [own for own in (*encoded, *initial) if own.primitive != "input"]
        scope.named["before a step"] = [tokens, *encoded, *initial]
        scope.named["after a step"] = [logits, *scope.final[-len(initial) :]]
        return logits

    def _scorer(self, loss: LossFunction) -> LossFunction:
        if loss is not losses.cross_entropy and (
            loss in vars(losses).values() or "target_lengths" in inspect.signature(loss).parameters
        ):
            name = getattr(loss, "__name__", loss)
            raise ValueError(
                f'loss must be "cross_entropy" or a function like it for a Seq2Seq, got {name!r}'
            )
        return loss

    def _labels(self, targets: Array, lengths: Any, target_lengths: Any) -> tuple[Array, Any]:
        return self.labels(targets, target_lengths)

    def _read_source(self, x: Any, lengths: Any, mask: Any) -> tuple[Arrays, Batch, Layout]:
        given, batch, layout = read_batch(self, x, lengths, None)
        if mask is not None:
            if self.attention is None:
                raise ValueError("mask must be None in a model without attention")
            if is_ragged(mask):
                mask, own = pad("mask", mask)
                if not np.array_equal(own, batch.lengths):  # type: ignore[arg-type]
                    raise ValueError(f"mask must have the lengths of x, {batch.lengths}, got {own}")
            mask = check_shape("mask", as_flags("mask", mask), layout.leading)
            given["visible"] = layout.to_plan(mask).astype(self.dtype)
        return given, batch, layout

    def _read(
        self, x: Any, lengths: Any, mask: Any, targets: Any, target_lengths: Any
    ) -> tuple[Arrays, Batch, Layout]:
        given, batch, layout = self._read_source(x, lengths, mask)
        labels, counts = self.labels(targets, target_lengths)
        is_single = not is_ragged(targets) and np.ndim(targets) == 1
        if len(labels) != batch.size or is_single != layout.is_single:
            expected = (
                "be one sequence like x" if layout.is_single else f"be {batch.size} sequences"
            )
            came = "one, without a batch axis" if is_single else f"a batch of {len(labels)}"
            raise ValueError(f"targets must {expected}, got {came}")
        # The last column always holds the end token, which also starts a sequence.
        given["tokens"] = np.roll(labels, 1, axis=1)
        return given, batch._replace(others={Rows.TARGET: Extent(labels.shape[1], counts)}), layout


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            hint = "; pass the outputs as targets=" if name == "state" else ""
            raise ValueError(f"{name} must be None, as a Seq2Seq reads whole sequences{hint}")


def _check_halves(encoder: Layer, decoder: Recurrent) -> int:
    """Returns the width of the encoder's outputs."""
    if not isinstance(encoder, Layer) or encoder.takes_targets:
        raise TypeError(f"encoder must be an lstmfast layer with one input, got {encoder!r:.80}")
    encoder._refuse_if_graph("be an encoder")
    if not isinstance(decoder, Recurrent) or decoder.input_shape:
        raise TypeError(f"decoder must be an LSTM, a GRU or an RNN, got {decoder!r:.80}")
    if decoder.bidirectional or decoder.reverse or decoder.pools:
        raise ValueError("decoder must run forward only, and return sequences")
    if encoder.pools or encoder.output_size is None:
        raise ValueError("encoder must give features of a known width for each step, not pool them")
    if encoder.output_shape:
        raise ValueError("encoder must give features, not frames; end it in Flatten or SpatialPool")
    if not (encoder.batch_first and decoder.batch_first):
        raise ValueError("encoder and decoder must have batch_first=True")
    if encoder.dtype != decoder.dtype:
        raise ValueError(f"encoder must be {decoder.dtype} like the decoder, got {encoder.dtype}")
    if any(leaf is decoder for _, leaf in encoder._leaves()):
        raise ValueError("decoder is already in the encoder, and weights cannot be shared")
    return encoder.output_size
