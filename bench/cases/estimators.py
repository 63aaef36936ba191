"""The estimators' work, and the bare networks that the peers run in their place."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from bench.cases.recurrent import Case, Shape, Work

KINDS = ("Classifier", "Regressor", "Tagger")
BATCH, BATCHES, CLASSES, WORDS = 16, 16, 5, 1000
SAMPLES = BATCH * BATCHES


class Job(NamedTuple):
    """Options are the defaults, but for those that fix the number of updates.

    There is no bank, since the peers run the trained network alone.
    """

    kind: str
    steps: int  # Of a sample, or of the tagger's longest sentence.
    channels: int
    hidden: int
    epochs: int

    def estimator(self) -> Any:
        from lstmfast import estimators  # Only here, so that the peers' other cases do not load it.

        options = {"hidden_size": self.hidden, "epochs": self.epochs, "batch_size": BATCH}
        if self.kind != "Tagger":
            options["bank_size"] = 0
        kind = getattr(estimators, f"LSTM{self.kind}")
        return kind(**options, early_stopping=False, random_state=0)

    def lengths(self, count: int) -> np.ndarray:
        return Case(Shape(count, self.steps, 1, 1), shortest=ceil(self.steps / 4)).lengths()

    def data(self, count: int = SAMPLES) -> tuple:
        """The arguments of `fit`. The first is also that of `predict`."""
        rng = np.random.default_rng(0)
        if self.kind == "Tagger":
            X = [rng.integers(WORDS, size=length) for length in self.lengths(count)]
            return [[f"w{word}" for word in words] for words in X], [x % CLASSES for x in X]
        X = rng.standard_normal((count, self.steps, self.channels))
        return X, np.arange(count) % CLASSES if self.kind == "Classifier" else rng.random(count)

    def fitted(self) -> Any:
        return self._replace(epochs=1).estimator().fit(*self.data())

    def network(self) -> Case:
        """What the estimator builds, on as many samples as it is fitted to."""
        fitted = self.fitted()
        body = next(layer for layer in fitted.model_.layers if hasattr(layer, "hidden_size"))
        options = {"bidirectional": fitted.bidirectional, "outputs": fitted.model_.output_size}
        if self.kind == "Tagger":
            steps = self.steps
            tokens = len(fitted.model_[0].parameters()["weight"])
            options |= {"tokens": tokens, "shortest": int(self.lengths(SAMPLES).min())}
        else:
            steps = ceil(self.steps / fitted.patch_size_)
            options["pools"] = fitted.model_[-3].kinds
        return Case(Shape(SAMPLES, steps, body.input_size, self.hidden), **options)


@dataclass(frozen=True)
class EstimatorCase(Work):
    """From the user's data for lstmfast, and from inputs that are ready for the peers."""

    job: Job
    mode: Literal["fit", "predict"]
    network: Case

    builder: ClassVar = "estimator_variants"

    @property
    def plain(self) -> Work:
        return self if self.mode == "fit" else self.network

    @property
    def peers(self) -> tuple[str, ...]:
        return ("pytorch",) if self.mode == "fit" else self.network.peers

    def __str__(self) -> str:
        kind, steps, channels, hidden, _ = self.job
        channels = channels if self.network.pools else 1
        return f"LSTM{kind}.{self.mode} {self.network.shape.batch},{steps},{channels},{hidden}"


def estimator_cases(job: Job, predicted: int) -> list[EstimatorCase]:
    network = job.network()
    fewer = replace(network, shape=network.shape._replace(batch=predicted))
    fewer = fewer if predicted > 1 else replace(fewer, shortest=None)
    return [EstimatorCase(job, "fit", network), EstimatorCase(job, "predict", fewer)]


@dataclass(frozen=True)
class ForecastCase(Work):
    """`predict` from raw histories for lstmfast. The peers run the network's encoder alone."""

    series: int
    steps: int
    horizon: int

    builder: ClassVar = "forecast_variants"

    def histories(self) -> list[np.ndarray]:
        noise = np.random.default_rng(0).standard_normal((self.series, self.steps))
        return [*(50 + 5 * np.sin(np.arange(self.steps) * np.pi / 6) + noise.cumsum(axis=1))]

    @property
    def plain(self) -> Case:
        from lstmfast.estimators.forecasting import network, pretrained

        body, *_, last = pretrained.read().encoder.layers
        steps = self.steps - network.first_read(self.steps)
        shape = Shape(self.series, steps, body.input_size, body.hidden_size, body.num_layers)
        return Case(shape, pools=("last",), outputs=last.output_size)

    @property
    def peers(self) -> tuple[str, ...]:
        return self.plain.peers

    def __str__(self) -> str:
        return f"LSTMForecaster.predict {self.series} × {self.steps}, horizon {self.horizon}"
