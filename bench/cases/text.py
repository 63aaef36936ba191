"""The character model's data and initial weights."""

from typing import NamedTuple

import numpy as np

from bench.cases.recurrent import Case, Shape

TEXT_CASE = Case(Shape(32, 64, 64, 128, 2), mode="train")
_HELD_OUT = 0.1

Batch = tuple[np.ndarray, np.ndarray]  # Tokens and the next tokens, each (batch, time).


class Text(NamedTuple):
    """Each row of a training batch continues that row of the batch before."""

    training: list[Batch]
    validation: Batch
    embedding: np.ndarray
    head: np.ndarray
    head_bias: np.ndarray


def _rows(tokens: np.ndarray) -> Batch:
    rows = TEXT_CASE.shape.batch
    used = (len(tokens) - 1) // rows * rows
    return tokens[:used].reshape(rows, -1), tokens[1 : used + 1].reshape(rows, -1)


def prepare_text(characters: str) -> Text:
    batch, time, features, hidden, _ = TEXT_CASE.shape
    if len(characters) < (least := 2 * batch * time):
        raise ValueError(f"expected a text of at least {least} characters, got {len(characters)}")
    alphabet, tokens = np.unique([ord(character) for character in characters], return_inverse=True)
    split = round((1 - _HELD_OUT) * len(tokens))
    x, y = _rows(tokens[:split])
    windows = [slice(start, start + time) for start in range(0, x.shape[1] - time + 1, time)]
    rng = np.random.default_rng(3)
    head = rng.uniform(-1, 1, (len(alphabet), hidden + 1)).astype(np.float32) / hidden**0.5
    return Text(
        training=[(x[:, window].copy(), y[:, window].copy()) for window in windows],
        validation=_rows(tokens[split:]),
        embedding=rng.standard_normal((len(alphabet), features), np.float32),
        head=head[:, :-1].copy(),
        head_bias=head[:, -1].copy(),
    )
