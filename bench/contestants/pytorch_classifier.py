"""The network and the training of `LSTMClassifier`, in PyTorch."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.cases import Arrays
from bench.contestants import Variant


class Classifier(torch.nn.Module):
    def __init__(self, settings: dict[str, Any], weights: list[Arrays], features: int) -> None:
        super().__init__()
        cell = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[settings["cell"]]
        self.body = cell(features, settings["hidden_size"], bidirectional=True)
        self.dropout = torch.nn.Dropout(settings["dropout"])
        self.head = torch.nn.Linear(*weights[1]["weight"].shape[::-1])
        for module, arrays in zip((self.body, self.head), weights, strict=True):
            module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})

    def forward(self, x: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        if lengths is None:
            y = self.body(x)[0]
            pooled = y.mean(0), y.max(0).values
        else:
            packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
            y = pad_packed_sequence(self.body(packed)[0])[0]
            padding = (torch.arange(len(y))[:, None] >= lengths)[..., None]
            pooled = y.sum(0) / lengths[:, None], y.masked_fill(padding, -math.inf).max(0).values
        return self.head(self.dropout(torch.cat(pooled, 1)))


def classifier_fit(
    settings: dict[str, Any],
    weights: list[Arrays],
    x: np.ndarray,
    lengths: np.ndarray,
    y: np.ndarray,
    threads: int,
) -> Variant:
    """Its results are those of `weights`, from which each fit starts."""
    torch.set_num_threads(threads)
    inputs, labels = torch.tensor(x).transpose(0, 1).contiguous(), torch.tensor(y)
    own = None if lengths.min() == lengths.max() else torch.tensor(lengths)

    def fit(epochs: int = settings["epochs"]) -> None:
        model = Classifier(settings, weights, x.shape[2])
        parameters, size = list(model.parameters()), settings["batch_size"]
        optimizer = torch.optim.AdamW(
            parameters, settings["learning_rate"], weight_decay=settings["weight_decay"], fused=True
        )
        updates = epochs * math.ceil(len(y) / size)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(size):
                optimizer.zero_grad()
                logits = model(inputs[:, rows], None if own is None else own[rows])
                torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
                torch.nn.utils.clip_grad_norm_(parameters, settings["clip_norm"], foreach=True)
                optimizer.step()
                schedule.step()

    @torch.inference_mode()
    def results(_: None) -> Arrays:
        model = Classifier(settings, weights, x.shape[2]).eval()
        return {"probabilities": model(inputs, own).softmax(1).numpy()}

    fit(1)  # The first optimiser imports much of PyTorch.
    return Variant(fit, results)
