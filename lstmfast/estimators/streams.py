"""The stream of an estimator that was fitted on named columns, which takes rows by name too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..checks import Array
from ..graph.models import Runnable
from ..graph.states import State
from ..graph.streams import Stream
from .sequences import column_names
from .tables import require_frames


class RowStream(Stream):
    """A step may be a dict or a pandas row, and several a frame. Arrays go in as they are."""

    __slots__ = ("_columns",)

    def __init__(
        self, model: Runnable, state: State, columns: Mapping[Any, list[str] | None]
    ) -> None:
        super().__init__(model, state)
        self._columns = columns

    def __reduce__(self) -> tuple[Any, ...]:
        return RowStream, (*super().__reduce__()[1], self._columns)

    def _step_in_general(self, x: Any, out: Any) -> Any:
        row = dict(x) if hasattr(x, "keys") and not column_names(x) else {}
        # A dict of arrays is the graph's own form of input.
        if self._are_names(list(row)) and not (list(row) == ["x"] and np.ndim(row["x"])):
            x = self._channels("x", [row])[0]
        return super()._step_in_general(x, out)

    def _run_in_general(self, chunk: Any) -> Any:
        return super()._run_in_general(self._by_name("chunk", chunk))

    def _step_many(self, streams: Sequence[Stream], X: Any) -> Any:
        return super()._step_many(streams, self._by_name("X", X))

    def _by_name(self, name: str, rows: Any) -> Any:
        return self._channels(name, rows) if self._are_names(column_names(rows)) else rows

    def _are_names(self, labels: list[Any]) -> bool:
        """Not the numbers that pandas gives to columns without names."""
        return any(isinstance(label, str) or label in self._columns for label in labels)

    def _channels(self, name: str, rows: Any) -> Array:
        require_frames()
        from .tables.long import channels_of

        return channels_of(name, rows, self._columns)
