"""An estimator's network in PyTorch, trained with its optimiser for as many updates."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.cases.estimators import BATCH, BATCHES, CLASSES, SAMPLES, EstimatorCase
from bench.cases.recurrent import Arrays, make_data, time_major
from bench.contestants import Variant
from bench.contestants.pytorch_models import Network, trainable, values_of

_LOSSES = {"Regressor": functional.mse_loss}


def estimator_variants(case: EstimatorCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = True
    network, settings = case.network, case.job.estimator()
    x = torch.tensor(time_major(make_data(network)["x"]))
    lengths = torch.tensor(network.lengths()) if network.ragged else None
    shape, loss = (1 if network.pools else len(x), SAMPLES), _LOSSES.get(case.job.kind)
    y = torch.rand(*shape, network.outputs) if loss else torch.randint(CLASSES, shape)
    loss = loss or functional.cross_entropy

    def batch(values: torch.Tensor, rows: Any) -> Any:
        if lengths is None:
            return values[:, rows]
        return pack_padded_sequence(values[:, rows], lengths[rows], enforce_sorted=False)

    def fit() -> None:
        model = Network(replace(network, mode="train"), settings.dropout)
        parameters = list(trainable(model).values())
        optimizer = torch.optim.AdamW(parameters, settings._learning_rate(), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.epochs * BATCHES)
        for _ in range(settings.epochs):
            for rows in torch.randperm(SAMPLES).split(BATCH):
                optimizer.zero_grad()
                outputs, targets = values_of(model(batch(x, rows))[0]), values_of(batch(y, rows))
                loss(outputs.flatten(0, -2), targets.flatten(0, outputs.ndim - 2)).backward()
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm, foreach=True)
                optimizer.step()
                schedule.step()

    @torch.inference_mode()
    def results(_: None) -> Arrays:
        outputs = Network(network)(batch(x, slice(None)))[0]
        outputs = outputs if lengths is None else pad_packed_sequence(outputs)[0]
        return {"y": outputs.numpy().swapaxes(0, 1)}

    return {"module": Variant(fit, results)}
