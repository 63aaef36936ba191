"""PyTorch's CTC loss, perplexity, and generation as a loop over its cells or its module."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bench.cases.language import CtcCase, GenerationCase, PerplexityCase
from bench.cases.recurrent import Arrays, time_major, weights_of
from bench.contestants import Variant


def ctc_variants(case: CtcCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    data = case.data()
    logits = torch.tensor(time_major(data.pop("logits")), requires_grad=True)
    targets_and_lengths = [torch.tensor(array) for array in data.values()]

    def call(logits: torch.Tensor) -> Any:
        total = functional.ctc_loss(logits.log_softmax(2), *targets_and_lengths, reduction="sum")
        loss = total / case.batch
        return loss.detach(), torch.autograd.grad(loss, logits)[0].transpose(0, 1)

    def results(output: Any) -> Arrays:
        # Over hundreds of frames, its float32 gradient has too few digits left to check against.
        return {"loss": output[0].numpy(), "gradient": call(logits.double())[1].numpy()}

    return {"ctc_loss": Variant(partial(call, logits), results)}


def _draw(case: GenerationCase, logits: torch.Tensor) -> torch.Tensor:
    if not case.temperature:
        return logits.argmax(1)
    order = None
    if case.top_k:
        logits, order = logits.topk(case.top_k)
    elif case.top_p < 1:
        logits, order = logits.sort(descending=True)
    probabilities = (logits / case.temperature).softmax(1)
    if case.top_p < 1:
        probabilities *= probabilities.cumsum(1) - probabilities < case.top_p
    # For a large vocabulary this is much faster than torch.multinomial.
    sums = probabilities[0].cumsum(0)
    chosen = torch.searchsorted(sums, torch.rand(1) * sums[-1])
    return chosen if order is None else order[0, chosen]


def generation_loops(case: GenerationCase, module: torch.nn.RNNBase) -> dict[str, Variant]:
    embedding, head = map(torch.tensor, case.tables())
    cells = [torch.nn.LSTMCell(case.hidden, case.hidden) for _ in range(case.layers)]
    for layer, cell in enumerate(cells):
        cell.load_state_dict(weights_of(module.state_dict(), f"_l{layer}"))

    def through_cells(x: torch.Tensor, states: Any) -> Any:
        states = states or [None] * len(cells)
        for layer, cell in enumerate(cells):
            x, _ = states[layer] = cell(x, states[layer])
        return x, states

    def generate(step: Any) -> torch.Tensor:
        tokens, state = [torch.zeros(1, dtype=torch.long)], None
        for _ in range(case.count):
            h, state = step(functional.embedding(tokens[-1], embedding), state)
            tokens.append(_draw(case, functional.linear(h, head)))
        return torch.cat(tokens[1:])

    return {
        name: Variant(partial(generate, step), lambda tokens: {"tokens": tokens.numpy()})
        for name, step in {"cells": through_cells, "module": module}.items()
    }


def perplexity_call(case: PerplexityCase, module: torch.nn.RNNBase) -> Variant:
    embedding, head, text = map(torch.tensor, (*case.tables(), case.text()))

    def loss() -> torch.Tensor:
        h, _ = module(functional.embedding(text[:-1], embedding))
        return functional.cross_entropy(functional.linear(h, head), text[1:])

    return Variant(loss, lambda found: {"loss": found.numpy()})
