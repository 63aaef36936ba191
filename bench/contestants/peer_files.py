"""How a runtime takes many streams of a file: in a call for each, or as one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench.cases.files import FileCase
from bench.cases.recurrent import Arrays
from bench.contestants import Variant


def _repeated(call: Callable[[], Any], count: int) -> Any:
    """Every call finds its state in the cache, which favours the peer."""
    for _ in range(count - 1):
        call()
    return call()


def over_streams(case: FileCase, build: Callable[[int], dict[str, Variant]]) -> dict[str, Variant]:
    """`build` gives a runtime's variants for a batch of that size."""
    single = build(1)
    if case.streams == 1:
        return single
    found = {
        name: own._replace(call=partial(_repeated, own.call, case.streams))
        for name, own in single.items()
    }
    if not case.folded(case.streams).exists():
        return found
    sample = next(iter(single.values()))
    shapes = {name: array.shape for name, array in sample.results(sample.call()).items()}

    def first_stream(variant: Variant, output: Any) -> Arrays:
        return {k: own[*map(slice, shapes[k])] for k, own in variant.results(output).items()}

    return found | {
        f"{name}, batched": own._replace(results=partial(first_stream, own))
        for name, own in build(case.streams).items()
    }
