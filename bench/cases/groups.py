"""The wide benchmark's cases: each feature through each interface, small and large."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bench.cases import networks, parts
from bench.cases.convlstm import FrameCase, FrameShape
from bench.cases.deployed import series_case, stream_cases, text_case
from bench.cases.estimators import KINDS, SAMPLES, ForecastCase, Job, estimator_cases
from bench.cases.language import CtcCase, GenerationCase, PerplexityCase
from bench.cases.modules import BRANCHING, MODULES, ModuleCase
from bench.cases.networks import NetworkCase
from bench.cases.parts import PartCase
from bench.cases.pretrained import pretrained_cases
from bench.cases.published import RACES, Manifest
from bench.cases.recurrent import BUILT_IN, CELLS, Case, Shape, Work
from bench.cases.regimes import fresh_sizes
from bench.cases.seq2seq import PairsCase

Cases = Iterator[Work]
Bounds = tuple[int, ...]

_MODES = ("inference", "train")
_STACK = {"layers": 2, "bidirectional": True}


class Draw:
    """Fresh sizes for the small cases or for the large ones."""

    def __init__(self, seed: int, large: bool, folder: Path) -> None:
        self.rng, self.large, self.folder = np.random.default_rng(seed), large, folder

    def sizes(self, least: Bounds, middle: Bounds, greatest: Bounds) -> list[int]:
        """Small sizes reach up to the middle ones, and large sizes start there."""
        bounds = (middle, greatest) if self.large else (least, middle)
        return fresh_sizes(*bounds, 1, int(self.rng.integers(2**32)))[0]

    def size(self, least: int, middle: int, greatest: int) -> int:
        return self.sizes((least,), (middle,), (greatest,))[0]

    def case(self, mode: str = "inference", cell: str | None = None, **options: Any) -> Case:
        """Options may fix sizes of the shape too."""
        shape = Shape(*self.sizes((2, 5, 1, 8), (8, 30, 32, 80), (48, 80, 160, 256)))
        fixed = {name: options.pop(name) for name in Shape._fields if name in options}
        cell = cell or self.choice(CELLS)
        return Case(shape._replace(**fixed), cell, mode, **options)

    def parts(self, names: Any, *widths: int) -> Cases:
        for name in names:
            yield PartCase(name, *self.sizes((1, 5), (8, 30), (64, 100)), self.size(*widths))

    def network(self, name: str, mode: Any) -> NetworkCase:
        sizes = self.sizes((2, 16, 1, 8), (16, 50, 16, 64), (64, 200, 64, 256))
        return NetworkCase(name, mode, *sizes, kernel=int(self.rng.choice([3, 5, 7])))

    def module(self, name: str, mode: Any, interface: Any) -> ModuleCase:
        sizes = self.sizes((1, 12, 4, 8), (8, 30, 16, 64), (48, 80, 64, 192))
        return ModuleCase(name, mode, *sizes, interface)

    def choice(self, options: Sequence[str]) -> str:
        return options[self.rng.integers(len(options))]


def layers(draw: Draw) -> Cases:
    for mode in _MODES:
        yield from (draw.case(mode, cell) for cell in BUILT_IN)
        yield draw.case(mode, batch=1, layers=3)
        yield draw.case(mode, batch=1, bidirectional=True)
        yield draw.case(mode, **_STACK)
        yield draw.case(mode, shortest=1, bidirectional=True)
        yield draw.case(mode, dtype="float64")
    yield draw.case(shortest=1, interface="list")


def options(draw: Draw) -> Cases:
    for mode in _MODES:
        yield draw.case(mode, "lstm", peephole=True)
        yield draw.case(mode, "lstm", layer_norm=True)
        case = draw.case(mode, "lstm")
        yield replace(case, projection=case.shape.hidden // 2)
    yield draw.case(cell="gru", reset_before=True)
    yield draw.case("train", layers=2, dropout=0.2)
    yield draw.case("train", recurrent_dropout=0.2)
    yield draw.case("train", checkpoint=True)


def sequential(draw: Draw) -> Cases:
    for mode in _MODES:
        tokens, classes = draw.sizes((20, 2), (200, 10), (2000, 50))
        yield draw.case(mode, tokens=tokens, bidirectional=True, outputs=classes)
        yield draw.case(mode, tokens=tokens, layers=2, outputs=tokens)
        yield draw.case(mode, pools=("last",), outputs=classes)
        yield draw.case(mode, bidirectional=True, pools=("mean", "max"), outputs=classes)


def stateless(draw: Draw) -> Cases:
    for mode in _MODES:
        yield draw.case(mode, layers=0, outputs=draw.size(2, 64, 1000))
        yield draw.case(mode, layers=0, tokens=draw.size(20, 500, 20_000))
        yield from (draw.case(mode, layers=0, pools=(kind,)) for kind in ("mean", "max"))
    yield from draw.parts(parts.LAYERS, 4, 64, 400)


def models(draw: Draw) -> Cases:
    return (draw.network(name, "update") for name in networks.MODELS for _ in range(2))


def temporal(draw: Draw) -> Cases:
    yield from (draw.network(name, "inference") for name in networks.MODELS)
    yield from (draw.network(name, mode) for name, mode in product(networks.LAYERS, _MODES))


def streams(draw: Draw) -> Cases:
    one, tokens = {"batch": 1, "time": 1}, draw.size(20, 100, 1000)
    yield from (draw.case(interface=way, **one) for way in ("default", "out=", "call"))
    yield draw.case(layers=2, **one)
    yield draw.case(tokens=tokens, outputs=tokens, **one)
    yield draw.case(time=1)
    yield draw.case(batch=draw.size(2, 16, 256), time=1, interface="step_many")
    yield draw.case(batch=1, interface="run")


def fit(draw: Draw) -> Cases:
    yield from (draw.case("fit", cell, hidden=draw.size(8, 48, 128)) for cell in CELLS)
    yield draw.case("fit", "lstm", hidden=draw.size(8, 32, 64), **_STACK)


def estimators(draw: Draw) -> Cases:
    for kind in KINDS:
        steps = draw.size(8, 16, 30) if kind == "Tagger" else draw.size(12, 60, 300)
        job = Job(kind, steps, *draw.sizes((1, 16), (4, 48), (12, 96)), epochs=4)
        yield from estimator_cases(job, SAMPLES if draw.large else 1)


def drop_in(draw: Draw) -> Cases:
    cases = [draw.case(mode, cell) for mode, cell in product(_MODES, CELLS)]
    cases += [draw.case("train", "lstm", **_STACK), draw.case("train", shortest=1)]
    cases += [draw.case(batch=1, time=1), draw.case("fit", "lstm", hidden=draw.size(8, 48, 128))]
    cases += [draw.case("train", "lstm", precision="mixed")]
    cases += [draw.case(mode, by_cell=True) for mode in _MODES]
    return (replace(case, interface="drop-in") for case in cases)


def imported(draw: Draw) -> Cases:
    tokens, classes = draw.sizes((20, 2), (200, 10), (2000, 50))
    yield draw.case(interface="loaded", tokens=tokens, pools=("last",), outputs=classes)
    yield draw.case(interface="from_torch", **_STACK)
    yield draw.case(interface="from_onnx", tokens=tokens, layers=2, outputs=classes)
    yield draw.case(cell="lstm", interface="from_keras", shortest=1, bidirectional=True)


def quantized(draw: Draw) -> Cases:
    for precision in ("int16", "int8"):
        tokens = draw.size(20, 200, 2000)
        cases = [draw.case(batch=1), draw.case(batch=1, time=1), draw.case(shortest=1, **_STACK)]
        cases += [draw.case(interface="loaded", tokens=tokens, outputs=tokens)]
        cases += [draw.case(layers=0, outputs=draw.size(16, 128, 1000))]
        yield from (replace(case, precision=precision) for case in cases)


def losses(draw: Draw) -> Cases:
    return draw.parts(parts.LOSSES, 2, 32, 1000)


def optimizers(draw: Draw) -> Cases:
    return draw.parts(parts.OPTIMIZERS, 8, 96, 400)


def crf(draw: Draw) -> Cases:
    return draw.parts(parts.CRF, 3, 12, 50)


def ctc(draw: Draw) -> Cases:
    batch, frames, classes = draw.sizes((1, 30, 5), (8, 100, 30), (32, 400, 500))
    yield CtcCase(batch, frames, classes, frames // 5)
    yield from draw.parts(["ctc greedy", "ctc beam_search"], 5, 30, 100)


def language(draw: Draw) -> Cases:
    def model() -> list[int]:
        return draw.sizes((30, 1, 16), (200, 2, 128), (10_000, 2, 256))

    yield GenerationCase(*model())
    for way in ({}, {"top_k": 20}, {"top_p": 0.9}):
        yield GenerationCase(*model(), temperature=0.8, **way)
    yield PerplexityCase(*model(), count=draw.size(20, 200, 1000))


def seq2seq(draw: Draw) -> Cases:
    def sizes() -> list[int]:
        return draw.sizes((2, 4, 10, 8), (16, 12, 60, 48), (48, 24, 1000, 128))

    kinds = [None, "additive", "dot", "bilinear"]
    first, second, third, fourth = (kinds[k] for k in draw.rng.permutation(len(kinds)))
    yield from (PairsCase("train", kind, *sizes()) for kind in (first, second))
    yield PairsCase("beam", third, *sizes())
    yield PairsCase("beam", fourth, 4, *sizes()[1:], one_by_one=True)


def convlstm(draw: Draw) -> Cases:
    for mode in _MODES:
        sizes = draw.sizes((1, 3, 6, 1, 4), (4, 6, 16, 2, 12), (8, 10, 32, 4, 32))
        yield FrameCase(FrameShape(*sizes, kernel=3, layers=1 + draw.large), mode)


def deepbench(draw: Draw) -> Cases:
    """Its LSTM inference shapes, whatever the seed."""
    sizes = [(25, 512), (25, 1024), (25, 2048)] if draw.large else [(150, 256)]
    for (time, hidden), batch in product(sizes, (1, 2, 4)):
        yield Case(Shape(batch, time, hidden, hidden))


@cache
def _models_folder() -> Path | None:
    if data := os.environ.get("LSTMFAST_DATA"):
        return Path(data, "models")
    print("Published models are left out, as LSTMFAST_DATA does not name a folder with models/.")
    return None


def pretrained(draw: Draw) -> Cases:
    if not draw.large and (models := _models_folder()):
        yield from pretrained_cases(models, draw.folder)


def published(draw: Draw) -> Cases:
    """The seed picks a model for each race. `bench published` runs them all."""
    if models := _models_folder():
        manifest = Manifest(models / "zoo.json", draw.folder)
        for race in RACES:
            if draw.large or race != "clip":
                yield manifest.case(draw.choice(manifest.names(race)), race, draw.size(4, 32, 256))


def graphs(draw: Draw) -> Cases:
    for mode, way in product(_MODES, ("from_symbols", "from_keras", "from_onnx")):
        yield draw.module(BRANCHING, mode, way)


def modules(draw: Draw) -> Cases:
    yield from (draw.module(name, "inference", "from_torch") for name in MODULES)
    yield from (draw.module(name, "train", "from_torch") for name in ("Attention", "CellLoop"))


def cells(draw: Draw) -> Cases:
    for mode, cell in product(_MODES, ("lstm", "slstm")):
        yield draw.case(mode, cell, interface="equations")
    yield draw.case(cell="lstm", interface="equations", batch=1, time=1)


def mixed(draw: Draw) -> Cases:
    cases = [draw.case("train", cell) for cell in CELLS]
    cases += [draw.case("fit", "lstm", hidden=draw.size(8, 96, 192))]
    return (replace(case, precision="mixed") for case in cases)


def deployed(draw: Draw) -> Cases:
    def sizes() -> list[int]:
        return [draw.size(1, 1, 16), *draw.sizes((20, 1), (80, 4), (400, 12))]

    yield series_case("Classifier", *sizes(), draw.folder)
    yield series_case("Regressor", *sizes(), draw.folder)
    yield series_case("Tagger", *sizes(), draw.folder)
    yield (plain := series_case("Classifier", *sizes(), draw.folder, bank_size=0))
    yield replace(plain, interface="session")
    yield text_case(draw.size(1, 1, 64), draw.size(5, 20, 100), draw.folder)
    yield from stream_cases(*draw.sizes((1, 16, 4), (4, 48, 32), (24, 128, 256)), draw.folder)


def forecaster(draw: Draw) -> Cases:
    yield ForecastCase(draw.size(1, 1, 200), *draw.sizes((48, 4), (150, 12), (600, 48)))


GROUPS: dict[str, Callable[[Draw], Cases]] = {
    group.__name__.replace("_", "-"): group
    for group in (
        layers, options, cells, sequential, stateless, temporal, models, graphs, streams, fit,
        mixed, estimators, deployed, forecaster, drop_in, imported, modules, published, pretrained,
        quantized, losses, optimizers, crf, ctc, language, seq2seq, convlstm, deepbench,
    )
}  # fmt: skip
