"""Running a fitted classifier, regressor or tagger: predictions, its graph, and streams."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._series import Views
from ..checks import FLOAT32, Array
from ..graph.states import State
from ..graph.streams import Stream
from ..layers import CRF, Graph, JoinedPool, Layer, Sequential
from ..symbols.symbol import Symbol
from . import graphs
from .base import patch
from .examples import ExampleReader
from .graphs import Fitted
from .inputs import known_ids
from .missing import filled
from .scaling import LARGEST
from .sequences import CHUNK_STEPS, Sequences, as_list
from .streams import RowStream

# Series and scales within this factor of 1 are safe in float32 before they are standardised.
REACH = 1e18

# From a batch of the network's outputs and its lengths, or None without padding, to answers.
Finish = Callable[[Array, Any], Array]
Groups = Iterable[tuple[Array, Array]]


class Graphs:
    """Those of one fit, each made at its first use. They share the estimator's layers."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted, self.dtype, self._made = fitted, fitted.dtype, dict[Any, Graph]()
        self.takes_tokens, self.has_flags = fitted.model_.takes_tokens, bool(fitted.flagged)

    @functools.cached_property
    def _known(self) -> Array:
        return known_ids(self.fitted.seen_tokens_)

    @functools.cached_property
    def views(self) -> Views:
        own = self.fitted
        return Views(own.views_, own.input_mean_, own.input_scale_, self.dtype, LARGEST)

    @functools.cached_property
    def _of_tokens(self) -> Graph:
        return graphs.token_graph(self.fitted)

    @functools.cached_property
    def _of_prepared(self) -> Graph:
        return graphs.prepared_graph(self.fitted)

    def get(self, key: Any, make: Callable[[], Graph]) -> Graph:
        if (graph := self._made.get(key)) is None:
            graph = self._made.setdefault(key, make())
        return graph

    def raw(self, link: Callable[[Symbol], dict[str, Symbol]]) -> Graph:
        if not (self.takes_tokens or self.dtype != FLOAT32 or _are_within_reach(self.fitted)):
            raise ValueError(
                f"a graph in float32 cannot take series whose size is beyond {1 / REACH:g} to "
                f"{REACH:g}: give them other units, or fit with dtype='float64'"
            )
        return self.get("raw", lambda: graphs.raw_graph(self.fitted, link))

    def of_tokens(self, ids: Array, lengths: Any) -> Array:
        outputs: Array = self._of_tokens(self._known.take(ids, mode="clip"), None, lengths)[0]
        return outputs

    def of_prepared(self, views: Array, lengths: Any) -> Array:
        outputs: Array = self._of_prepared(views, None, lengths)[0]
        return outputs

    def padded_views(self, x: Sequences, rows: Array) -> Array:
        if not x.lengths[rows].any():
            return np.empty((len(rows), 0, self.fitted.input_mean_.size), self.dtype)
        if x.values.dtype.char not in "fd":
            # Only these rows are converted.
            x, rows = x[rows], np.arange(len(rows))
        return self.views.of_samples(x.values, x.starts[rows], x.lengths[rows], True)

    def of_raw(self, x: Array) -> Array | None:
        """Of (samples, time, channels), which may have holes. None if it needs an error."""
        views = None if self.has_flags else self.views.of_batch(x)
        if views is None and (first_values := self.fitted.fill_values_) is not None:
            lengths, flagged = np.full(len(x), x.shape[1]), self.fitted.flagged_channels_
            values = filled(x.reshape(-1, x.shape[2]), lengths, first_values, flagged)
            views = self.views.of_batch(values.reshape(*x.shape[:2], -1))
        return None if views is None else self.of_prepared(views, None)


# Outside the estimators, so that none is saved, copied or pickled with one.
_GRAPHS = weakref.WeakKeyDictionary[Any, Graphs]()


class Predictor(ExampleReader):
    @property
    def graph_(self) -> Graph:
        """The whole estimator, from raw (batch, time, channels) or token ids to its prediction.

        That is `predict_proba` where there is one, and the scores of a tagger with a CRF. The graph
        shares its layers with `model_`, and is not saved.
        """
        return self._graphs().raw(self._link)

    def stream(self, state: State = None) -> Stream:
        """A stream of `graph_`. Each raw step gives the prediction for the sequence so far.

        After a fit on named columns, it also takes rows and frames, and matches them by name.
        """
        graph = self.graph_
        self._check_causal("stream")
        columns = getattr(self, "columns_", dict.fromkeys(getattr(self, "channel_names_", ())))
        return RowStream(graph, state, columns) if columns else graph.stream(state)

    def _check_causal(self, action: str) -> None:
        layers, fitted = self._layers(), self._graphs().fitted
        views = fitted.views_ or ()
        causal_views = tuple(view for view in views if view != "shape") or ("values",)
        needs = {
            "bidirectional=False": any(getattr(own, "bidirectional", False) for own in layers),
            "pooling='last'": any(
                isinstance(own, JoinedPool) and own.kinds != ("last",) for own in layers
            ),
            "patch_size=1": fitted.patch_size_ > 1,
            f"views={causal_views}": "shape" in views,
            "bank_size=0": fitted.bank_ is not None,
            "crf=False": isinstance(layers[-1], CRF),
        }
        if options := [option for option, is_needed in needs.items() if is_needed]:
            raise ValueError(
                f"this {type(self).__name__} cannot {action}, as it needs the whole sequence at "
                f"once: fit it with {', '.join(options)}"
            )

    def _for_export(self, has_state: bool) -> tuple[Graph, dict[str, Any]]:
        """For `lstmfast.to_onnx`: the graph, and the names that a user of the file needs."""
        graph = self.graph_
        if has_state:
            self._check_causal("carry a state")
        labels = {
            "classes": self.classes_.tolist() if hasattr(self, "classes_") else None,
            "channels": getattr(self, "channel_names_", None),
            "vocabulary": self.vocabulary_.ids_ if self.input_kind_ == "words" else None,
        }
        return graph, {name: own for name, own in labels.items() if own is not None}

    def _link(self, outputs: Symbol) -> dict[str, Symbol]:
        """The prediction, by its name."""
        raise NotImplementedError

    def _graphs(self) -> Graphs:
        """They are made anew whenever an attribute that they come from is another object."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        sources, made = [*map(vars(self).get, Fitted._fields)], _GRAPHS.get(self)
        if made is None or not all(map(operator.is_, sources, made.fitted)):
            made = _GRAPHS[self] = Graphs(Fitted._make(sources))
        return made

    def _layers(self) -> tuple[Layer, ...]:
        assert isinstance(self.model_, Sequential)
        return self.model_.layers

    def _read_fitted(self, X: Any) -> Sequences:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._read(X)

    def _answers(self, X: Any, finish: Finish) -> Any:
        """What `finish` makes of the network's outputs, for each sample or else each step."""
        made = self._graphs()
        if (outputs := self._outputs_at_once(made, X)) is None:
            return self._answers_for(X, self._read(X), finish)
        answers = finish(outputs, None)
        return [answers[0]] if outputs.ndim == 3 and type(X) is list else answers

    def _answers_for(self, X: Any, x: Sequences, finish: Finish) -> Any:
        return self._collected(X, x, self._outputs(x), finish)

    def _outputs_at_once(self, made: Graphs, X: Any) -> Array | None:
        """Those of a plain X that needs no reading, and None for any other."""
        is_one = type(X) is list and len(X) == 1
        if self.input_kind_ == "words":
            if not (is_one and type(X[0]) in (str, list)):
                return None
            return made.of_tokens(self.vocabulary_._ids_of(0, X[0])[None], None)
        x = X[0][None] if is_one and type(X[0]) is np.ndarray else X
        if type(x) is not np.ndarray or not x.size:
            return None
        if made.takes_tokens:
            is_plain = x.ndim == 2 and x.dtype.kind == "i" and x.size <= CHUNK_STEPS
            return made.of_tokens(x, None) if is_plain and x.min() >= 0 else None
        if x.ndim == 2 and (is_one or self._has_usual_columns(x)):
            x = x[..., None]
        elif x.ndim == 3 and self.channels_first:
            x = x.swapaxes(1, 2)
        if x.shape[2:] != (self.n_channels_,) or x.dtype.char not in "fd":
            return None
        if len(x) <= (size := max(CHUNK_STEPS // x.shape[1], 1)):
            return made.of_raw(x)
        # The outputs of every step could be many times as large as the answers.
        if not self.model_.pools:
            return None
        parts: list[Any] = [made.of_raw(x[at : at + size]) for at in range(0, len(x), size)]
        return None if any(part is None for part in parts) else np.concatenate(parts)

    def _has_usual_columns(self, table: Array) -> bool:
        columns = table.shape[1]
        is_same = columns == getattr(self, "n_features_in_", columns)
        return is_same and columns > 1 and not hasattr(self, "feature_names_in_")

    def _outputs(self, x: Sequences) -> Iterator[tuple[Array, Array]]:
        """Groups of rows, each with the network's outputs."""
        made = self._graphs()
        for rows in x.chunks():
            lengths = x.lengths[rows]
            if made.takes_tokens:
                yield rows, made.of_tokens(x.padded(rows), lengths)
            else:
                yield rows, made.of_prepared(made.padded_views(x, rows), lengths)

    def _embeddings(self, layers: Iterable[Layer], x: Sequences) -> Iterator[tuple[Array, Array]]:
        """Groups of rows, each with the outputs of these first layers of the network."""
        model, x = Sequential(*layers), self._prepare(x, self.model_.dtype)
        for rows in x.chunks():
            batch, lengths = self._inputs(x, rows)
            yield rows, model(batch, None, lengths)[0]

    def _inputs(self, x: Sequences, rows: Array, steps: Array | None = None) -> tuple[Array, Array]:
        batch, size = x.padded(rows, steps=steps), self.patch_size_
        return batch if size == 1 else patch(batch, size), (x.lengths[rows] + (size - 1)) // size

    def _collected(self, X: Any, x: Sequences, groups: Groups, finish: Finish) -> Any:
        """From groups of samples with their outputs to answers in the form of X."""
        answers = ((rows, finish(outputs, x.lengths[rows])) for rows, outputs in groups)
        if not self.model_.pools:
            return _each_step(X, x, answers)
        if x.table is not None:
            x.table.warn_if_reordered()
        places, parts = zip(*answers, strict=True)
        return np.concatenate(parts)[np.concatenate(places).argsort()]


def _each_step(X: Any, x: Sequences, groups: Groups) -> Any:
    """A row for each of a long table's, one array for an array, and otherwise a list."""
    results: list[Any] = [None] * len(x)
    for rows, padded in groups:
        for row, result in zip(rows, padded, strict=True):
            results[row] = result[: x.lengths[row]]
    if x.table is not None:
        return x.table.to_rows(np.concatenate(results))
    is_array = len(getattr(X, "shape", ())) > 1 and not (X.shape[1] == 1 and as_list(X))
    return np.stack(results) if is_array and not np.ptp(x.lengths) else results


def _are_within_reach(fitted: Fitted) -> bool:
    fills = () if fitted.fill_values_ is None else fitted.fill_values_
    sizes = np.abs(np.concatenate([fitted.input_mean_, fitted.input_scale_, fills], axis=None))
    return bool(sizes.max() < REACH and fitted.input_scale_.min() > 1 / REACH)
