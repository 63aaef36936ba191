"""Scoring and sampling language models: models from token ids to the next token's logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._stream import continue_tokens
from .checks import (
    Array,
    as_generator,
    as_integers,
    as_lengths,
    as_numbers,
    check_count,
    check_number,
)
from .graph.steps import Flow
from .graph.streams import Stream
from .layers import Embedding, Graph, Layer, Sequential, Softmax
from .layers.base import Seed, check_model
from .training import evaluate

# A long text is read in windows of about this many logits.
WINDOW_LOGITS = 1 << 21
BATCH_SIZE = 32


def perplexity(model: Layer, tokens: Any, lengths: Any = None) -> float:
    """exp of the mean cross-entropy of each token but the first, given all those before it.

    `tokens` is one (time,) text of any length, a list of texts, or a padded batch in the model's
    layout with `lengths`. Each text starts from a zero state, and each token counts equally.

    >>> from lstmfast import Dense
    >>> model = Sequential(Embedding(5, 2, std=0), Dense(2, 5, bias=False))
    >>> round(perplexity(model, [0, 3, 1, 4]), 4)
    5.0
    """
    model, known, classes = _language_model(model)
    if model.pools:
        raise ValueError("model must give logits at every step, so return_sequences must be on")
    texts = [_token_ids("tokens", text, known) for text in _texts(model, tokens, lengths)]
    if not any(len(text) > 1 for text in texts):
        raise ValueError("tokens must hold a text of at least 2 tokens, as the first is not scored")
    x, y = [text[:-1] for text in texts], [text[1:] for text in texts]
    window = max(WINDOW_LOGITS // (classes * min(len(texts), BATCH_SIZE)), 16)
    loss = evaluate(model, x, y, loss="cross_entropy", batch_size=BATCH_SIZE, truncate=window)
    with np.errstate(over="ignore"):
        return float(np.exp(loss))


def generate(
    model: Layer | Stream,
    prompt: Any,
    count: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: Any = (),
    seed: Seed = None,
) -> Array:
    """Continue the (time,) token ids of `prompt` by at most `count` more, and return those.

    temperature: divides the logits. 0 takes the likeliest token.
    top_k: draws from only this many of the likeliest tokens.
    top_p: and then from only the fewest likeliest that have this share of the probability.
    stop: a token id, or several. The result ends with the first that is drawn.

    Given a stream, it starts from that state and leaves it having read all but the last token,
    so that token is the next call's prompt. After an error or Ctrl-C, the stream has not moved.

    >>> from lstmfast import GRU, Dense
    >>> model = Sequential(Embedding(65, 16), GRU(16, 32), Dense(32, 65))
    >>> generate(model, [7, 3], 100, temperature=0.8, top_k=10, seed=0).shape
    (100,)
    """
    layer, known, classes = _language_model(model.model if isinstance(model, Stream) else model)
    prompt = _token_ids("prompt", prompt, known)
    if not len(prompt):
        raise ValueError("prompt must hold at least one token, such as the one that starts a text")
    count = min(check_count("count", count), np.iinfo(np.intp).max)
    temperature = check_number("temperature", temperature, minimum=0)
    top_k = classes if top_k is None else min(check_count("top_k", top_k), classes)
    if check_number("top_p", top_p, above=0) > 1:
        raise ValueError(f"top_p must be at most 1, got {top_p}")
    stops = np.zeros(classes, np.uint8)
    stop = () if stop is None else list(stop) if isinstance(stop, set | frozenset) else stop
    stops[_token_ids("stop", stop, classes)] = True
    bits = as_generator("seed", seed).bit_generator

    # The whole text comes from the weights of one moment, with a small embedding folded.
    signature = layer._stream_graph(folds=True).bound(layer._snapshot())
    stream = model if isinstance(model, Stream) else layer.stream()
    with stream:
        state, window = stream._flat_state.copy(), max(WINDOW_LOGITS // classes, 16)
        for start in range(0, len(prompt) - 1, window):
            layer._run_steps(signature, prompt[:-1][start : start + window], state)
        options = temperature, top_k, top_p, stops, bits
        tokens = continue_tokens(signature, state, prompt[-1], count, *options)
        stream._flat_state = state
    return tokens


def _language_model(model: object) -> tuple[Layer, int, int]:
    """The model up to its logits, and how many tokens it can read and write."""
    model = check_model(model)
    model._refuse_if_graph("be a language model")
    if model.takes_targets:
        raise TypeError("model must have one input, got a Seq2Seq, which has its own decoding")
    if isinstance(model, Graph) and len(model.inputs) + len(model.outputs) > 2:
        raise TypeError(f"model must have one input and one output, got {model!r}")
    leaves = [leaf for _, leaf in model._leaves()]
    known = next((leaf.num_embeddings for leaf in leaves if isinstance(leaf, Embedding)), 0)
    if not 0 < (classes := model.output_size or 0) <= known:
        raise ValueError(
            "model must start with an Embedding that has a row for each of its outputs, got "
            f"{known or 'no'} rows and {classes} outputs"
        )
    if model._flows() - {Flow.SAME_STEP, Flow.FORWARD}:
        raise ValueError("model must only run forward in time, or it sees what it is to predict")
    if model._cache.logits is None:
        model._cache.logits = _before_softmax(model)
    return (
        model if model._cache.logits is None else check_model(model._cache.logits),
        known,
        classes,
    )


def _before_softmax(model: Layer) -> Layer | None:
    *others, last = [layer for _, layer in model._chain()]
    if isinstance(last, Softmax):
        return Sequential(*others)
    if isinstance(last, Graph) and last._ends_in_softmax:
        inputs, outputs = last.config().values()
        logits = Graph(inputs, [y._call.operands[0] for y in outputs.values()])
        return logits if last is model else Sequential(*others, logits)
    return None


def _texts(model: Layer, tokens: Any, lengths: Any) -> list[Any]:
    if isinstance(tokens, list | tuple) and tokens and np.ndim(tokens[0]):
        texts = list(tokens)
    elif (array := as_numbers("tokens", tokens)).ndim in (1, 2):
        texts = [array] if array.ndim == 1 else list(array if model.batch_first else array.T)
    else:
        raise ValueError(f"tokens must be a text or a batch of them, got shape {array.shape}")
    if lengths is None:
        return texts
    ends = as_lengths(lengths, len(texts), max(map(len, texts), default=0))
    return [text[:end] for text, end in zip(texts, ends, strict=True)]


def _token_ids(name: str, value: Any, known: int) -> Array:
    tokens = np.atleast_1d(as_integers(name, value))
    if tokens.ndim > 1:
        raise ValueError(f"{name} must be a token id or a list of them, got shape {tokens.shape}")
    if (wrong := (tokens < 0) | (tokens >= known)).any():
        raise ValueError(
            f"{name} must hold token ids from 0 to {known - 1}, got {tokens[wrong][0]}"
        )
    return tokens
