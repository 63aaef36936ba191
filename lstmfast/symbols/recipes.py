"""A branching model as plain lists: recorded from symbols, and replayed on others or on values."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..checks import Array, check_count
from ..graph.scopes import Scope
from ..graph.states import State
from ..graph.values import Allowance, Rows, spending
from .calls import Composable, call_layer, levels_of, nested, parts_of
from .inputs import Input
from .nodes import LAYER, Carried, Node, add_layer, add_operation
from .symbol import Call, Symbol, operate

Result = TypeVar("Result")

# So that a small file cannot ask for a huge graph. Each level of a stack counts as a call.
MAX_INPUTS, MAX_CALLS = 1000, 20_000
# One call can make many: a dense layer has some for each row of a step.
MAX_PRIMITIVES = 1 << 18


@contextlib.contextmanager
def within_size() -> Iterator[None]:
    """Around one pass over a graph's calls."""
    left = Allowance(MAX_PRIMITIVES, sys.maxsize, sys.maxsize)
    try:
        with spending(left):
            yield
    except ValueError:
        if left.nodes >= 0:
            raise
        raise ValueError(f"a graph's calls must make at most {MAX_PRIMITIVES} primitives") from None


class Recipe(NamedTuple):
    """`outputs` count as a node's operands do."""

    layers: dict[str, Composable]
    nodes: list[Node]
    outputs: dict[str, int]

    def layer_of(self, node: Node) -> Composable | None:
        return self.layers[node.settings["name"]] if node.operation == LAYER else None

    def check_size(self, inputs: int) -> None:
        check_count("the count of a graph's inputs", inputs, maximum=MAX_INPUTS)
        calls = sum(
            1 if layer is None else layer._positions for layer in map(self.layer_of, self.nodes)
        )
        check_count("the count of a graph's calls", calls, 0, MAX_CALLS)

    def prefixes(self) -> list[str]:
        """One for each node. That of a layer's first call starts the names of its parameters."""
        counts: dict[str, int] = {}
        prefixes = []
        for node in self.nodes:
            kind = node.settings.get("kind", node.operation)
            name = node.settings["name"] if node.operation == LAYER else f"@{kind}"
            counts[name] = count = counts.get(name, 0) + 1
            prefixes.append(f"{name}." if count == 1 else f"{name}@{count}.")
        return prefixes


def calls_behind(outputs: Iterable[Symbol]) -> list[Call]:
    """All that these come from, in the order of writing."""
    found: dict[int, Call] = {}
    pending = [y._call for y in outputs]
    while pending:
        if (call := pending.pop()).serial not in found:
            found[call.serial] = call
            pending += [x._call for x in call.operands if isinstance(x, Symbol)]
    return [found[serial] for serial in sorted(found)]


def sequence_behind(x: Symbol) -> Symbol:
    """The one input with time that it comes from."""
    operands = [own for call in calls_behind([x]) for own in call.operands]
    found = {id(own): own for own in operands if isinstance(own, Input) and own._has_time}
    if len(found) != 1:
        raise ValueError(
            f"Repeat needs steps, or as a second argument the sequence to be as long as, since its "
            f"input comes from {len(found)} sequences"
        )
    return found.popitem()[1]


def record(inputs: Sequence[Input], outputs: Mapping[str, Symbol]) -> Recipe:
    # For each call, the number of its first result.
    firsts = {x._call.serial: index for index, x in enumerate(inputs)}
    count, recipe = len(inputs), Recipe({}, [], {})
    names: dict[int, str] = {}

    def number(x: Symbol | Array | None) -> Any:
        return firsts[x._call.serial] + x._result if isinstance(x, Symbol) else x

    for call in calls_behind(outputs.values()):
        if call.operation == "input":
            if call.serial not in firsts:
                raise ValueError("the outputs come from an Input that is not among the inputs")
            continue
        settings, results = call.settings, 1
        if isinstance(layer := call.layer, Composable):
            if id(layer) not in names:
                names[id(layer)] = _unused(settings["name"] or _usual_name(layer), recipe.layers)
                recipe.layers[names[id(layer)]] = layer
            settings, results = {"name": names[id(layer)]}, 1 + len(layer._layout.shapes)
        recipe.nodes.append(Node(call.operation, tuple(map(number, call.operands)), settings))
        firsts[call.serial], count = count, count + results
    recipe.outputs.update({name: number(y) for name, y in outputs.items()})
    recipe.check_size(len(inputs))
    return recipe


def _usual_name(layer: Composable) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(layer).__name__).lower()


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    own, count = name, 0
    while own in taken:
        own = f"{name}_{(count := count + 1)}"
    return own


def _operands(node: Node, results: Sequence[Result]) -> list[Any]:
    return [results[x] if isinstance(x, int) else x for x in node.operands]


@within_size()
def replay(
    recipe: Recipe, inputs: Sequence[Symbol], state: State = None, prefix: str = ""
) -> tuple[dict[str, Symbol], list[State]]:
    """The same calls on other symbols, with all their checks. `prefix` goes before each name.

    A state has an entry for each call of a layer that has one.
    """
    recipe.check_size(len(inputs))
    results, final = [*inputs], []
    layers = [*map(recipe.layer_of, recipe.nodes)]
    count = sum(bool(layer and layer._layout.shapes) for layer in layers)
    given = iter(parts_of(state, count, "layers with a state"))
    for node, layer in zip(recipe.nodes, layers, strict=True):
        operands = _operands(node, results)
        if layer is None:
            results.append(operate(node.operation, *operands, **node.settings))
            continue
        name, form = prefix + node.settings["name"], layer._layout.form
        if not operands:
            results.append(layer._on_symbols(None, None, name)[0])
            continue
        if layer._layout.shapes and (own := next(given)) is not None:
            operands[1:] = levels_of(form, own)
        y, *levels = call_layer(layer, operands[0], operands[1:], name)
        results += [y, *levels]
        final += [nested(form, levels)] if levels else []
    numbers = {name: check_count("an output", y, 0) for name, y in recipe.outputs.items()}
    return {name: results[y] for name, y in numbers.items()}, final


def build(recipe: Recipe, inputs: Sequence[Carried], scope: Scope, prefix: str) -> list[Carried]:
    """Add the nodes to a graph. Returns the inputs and then all their results."""
    results = [*inputs]
    for node, own in zip(recipe.nodes, recipe.prefixes(), strict=True):
        operands = _operands(node, results)
        if (layer := recipe.layer_of(node)) is not None:
            results += add_layer(scope, layer, prefix + own, operands)
        else:
            results.append(add_operation(scope, node.operation, operands, node.settings))
            scope.outputs[prefix + own] = results[-1].value
    return results


def time_axes(inputs: Sequence[Input], outputs: Iterable[Symbol]) -> list[Rows]:
    """Each input's. Those whose steps meet anywhere share one."""
    serials = [x._call.serial for x in inputs if x._has_time]
    meetings = set()
    for call in calls_behind(outputs):
        # Attention's queries need not have the steps of its keys.
        symbols = [x for x in call.operands if isinstance(x, Symbol)]
        clocks = [x._timing.clocks for x in symbols]
        meetings.add(frozenset[int]().union(*clocks[call.operation == "attention" :]))
    groups = [frozenset([serial]) for serial in serials]
    for meeting in filter(None, meetings):
        apart = [group for group in groups if not group & meeting]
        groups = [*apart, meeting.union(*[group for group in groups if group & meeting])]
    groups.sort(key=lambda group: min(map(serials.index, group)))
    axes = {serial: Rows.given(index) for index, group in enumerate(groups) for serial in group}
    return [axes.get(x._call.serial, Rows.SEQUENCE) for x in inputs]


def obstacle_to_streaming(outputs: Iterable[Symbol]) -> str | None:
    """What keeps a step's result from being that of the sequence so far, besides its kernels."""
    outputs = [*outputs]
    calls = calls_behind(outputs)
    operands = [x for call in calls for x in call.operands if isinstance(x, Symbol)]
    if any(x._result for x in (*operands, *outputs)):
        return "it uses a layer's final state, which is known only after the last step"
    if any(x._has_time and not x._timing.clocks for x in (*operands, *outputs)):
        return "it makes steps of its own, and does not give one for each that it gets"
    # The calls that have time, or come from any that has.
    timed = {x._call.serial for x in (*operands, *outputs) if x._has_time}
    after_time = set(timed)
    for call in calls:
        sources = {x._call.serial for x in call.operands if isinstance(x, Symbol)}
        if call.serial in timed and (sources & after_time) - timed:
            return "its steps read a summary of the whole sequence"
        if sources & after_time:
            after_time.add(call.serial)
    return None
