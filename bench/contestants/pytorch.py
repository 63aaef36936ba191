"""PyTorch, time-major: its modules with oneDNN and without, or a loop for cells that it lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Training loads it on first use, which each fork for memory would repeat.
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from bench.cases.language import GenerationCase, PerplexityCase
from bench.cases.recurrent import (
    LEARNING_RATE,
    STATES,
    Arrays,
    Case,
    make_data,
    make_weights,
    time_major,
    weights_of,
)
from bench.cases.text import TEXT_CASE, Text
from bench.contestants import Variant, equations
from bench.contestants.pytorch_convlstm import frame_variants as frame_variants
from bench.contestants.pytorch_estimators import estimator_variants as estimator_variants
from bench.contestants.pytorch_language import ctc_variants as ctc_variants
from bench.contestants.pytorch_language import generation_loops, perplexity_call
from bench.contestants.pytorch_models import (
    final_h,
    model_of,
    recurrent_module,
    settings,
    trainable,
    values_of,
)
from bench.contestants.pytorch_modules import module_case_variants as module_case_variants
from bench.contestants.pytorch_networks import network_variants as network_variants
from bench.contestants.pytorch_parts import part_variants as part_variants
from bench.contestants.pytorch_seq2seq import seq2seq_variants as seq2seq_variants


def version() -> str:
    return torch.__version__


def _sequence(case: Case, values: np.ndarray) -> Any:
    """Ragged batches are packed here, ahead of the timed call."""
    tensor = torch.tensor(time_major(values))
    if not case.ragged:
        return tensor
    return pack_padded_sequence(tensor, torch.tensor(case.lengths()), enforce_sorted=False)


def _array_of(values: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    return (values.float() if values.dtype == torch.bfloat16 else values).detach().numpy()


def _batch_first(like: Any, values: torch.Tensor) -> np.ndarray:
    if isinstance(like, PackedSequence):
        values, _ = pad_packed_sequence(like._replace(data=values))
    return _array_of(values).swapaxes(0, 1)


def _step(case: Case, data: Arrays, module: torch.nn.Module) -> dict[str, Variant]:
    x = _sequence(case, data["x"])
    parts = [torch.tensor(data[name]) for name in STATES[case.cell]]

    def as_state(parts: list) -> Any:
        return tuple(parts) if case.cell == "lstm" else parts[0]

    def results(state: Any) -> Arrays:
        new = zip(STATES[case.cell], state if case.cell == "lstm" else [state], strict=True)
        return {name: part.numpy().reshape(data[name].shape) for name, part in new}

    def with_output(out: Any) -> Arrays:
        return results(out[1]) | ({"y": _batch_first(x, out[0])} if case.is_network else {})

    found = {"module": Variant(partial(module, x, as_state(parts)), with_output)}
    if case.shape.layers * case.directions == 1 and not case.is_network:
        kind = getattr(torch.nn, f"{case.cell.upper()}Cell")
        cell = kind(case.shape.input, case.shape.hidden, dtype=x.dtype)
        cell.load_state_dict(weights_of(module.state_dict(), "_l0"))
        found["cell"] = Variant(partial(cell, x[0], as_state([p[0] for p in parts])), results)
    return found


def _inference(case: Case, data: Arrays, module: torch.nn.Module) -> dict[str, Variant]:
    if case.is_step:
        return _step(case, data, module)
    x = _sequence(case, data["x"])
    return {
        "module": Variant(partial(module, x), lambda out: {"y": _batch_first(x, values_of(out[0]))})
    }


def _train(case: Case, data: Arrays, module: torch.nn.Module) -> dict[str, Variant]:
    x = _sequence(case, data["x"])
    dy, parameters = values_of(_sequence(case, data["dy"])), trainable(module)
    leaves = parameters | ({} if case.tokens else {"dx": values_of(x).requires_grad_()})
    tensors = list(leaves.values())

    def call() -> Any:
        y = values_of(module(x)[0])
        return y, *torch.autograd.grad(y, tensors, dy)

    def results(output: Any) -> Arrays:
        grads = dict(zip(["y", *leaves], output, strict=True))
        found = {name: _batch_first(x, grads.pop(name)) for name in ("y", "dx") if name in grads}
        for name, grad in grads.items():
            values = grad[-case.shape.hidden :] if name.startswith("bias_hh") else grad
            found[name.replace("bias_ih", "bias").replace("bias_hh", "bias_hn")] = values.numpy()
        return found

    return {"module": Variant(call, results)}


def _fit(case: Case, data: Arrays, module: torch.nn.Module) -> dict[str, Variant]:
    head = torch.tensor(data["head"], requires_grad=True)
    x, targets = torch.tensor(data["x"]), torch.tensor(data["targets"])
    parameters = trainable(module)
    optimizer = torch.optim.Adam([*parameters.values(), head], lr=LEARNING_RATE, fused=True)
    # Of a GRU's second bias, only the candidate's part does not repeat the first.
    repeated = [p for name, p in parameters.items() if name.startswith("bias_hh")]

    def predict(x: torch.Tensor) -> torch.Tensor:
        return functional.linear(final_h(case, module(x.transpose(0, 1))[1]), head)

    def epoch() -> None:
        for batch in zip(x.split(case.shape.batch), targets.split(case.shape.batch), strict=True):
            optimizer.zero_grad()
            functional.mse_loss(predict(batch[0]), batch[1]).backward()
            for bias in repeated:
                bias.grad[: -case.shape.hidden] = 0
            optimizer.step()

    return {"module": Variant(epoch, lambda _: {"predictions": _array_of(predict(x))})}


def _scan(step: Any, state: tuple, sequence: torch.Tensor, reverse: bool) -> tuple:
    order, outputs = -1 if reverse else 1, []
    for inputs in sequence.unbind()[::order]:
        state, h = step(state, inputs)
        outputs.append(h)
    return state, torch.stack(outputs[::order])


def _loop(case: Case, data: Arrays) -> dict[str, Variant]:
    dtype = getattr(torch, case.dtype)
    operations = equations.Operations(
        sigmoid=torch.sigmoid,
        log_sigmoid=functional.logsigmoid,
        tanh=torch.tanh,
        exp=torch.exp,
        maximum=torch.maximum,
        split=partial(torch.chunk, dim=-1),
        join=partial(torch.cat, dim=-1),
        normalize=lambda sums, gain: functional.layer_norm(sums, gain.shape, gain),
        zeros=partial(torch.zeros, dtype=dtype),
        mask=lambda shape, rate: functional.dropout(torch.ones(shape, dtype=dtype), rate),
        scan=_scan,
    )
    weights = {k: torch.tensor(v) for k, v in equations.transposed(make_weights(case)).items()}
    x = _sequence(case, data["x"])
    forward = partial(equations.run, operations, case, weights, x)
    if case.is_step:
        state = equations.state_rows(case, {k: torch.tensor(v) for k, v in data.items()})
        return {
            "loop": Variant(
                partial(forward, state), lambda out: equations.state_results(case, out[1])
            )
        }
    if case.mode == "inference":
        return {"loop": Variant(forward, lambda out: equations.sequence_results(out[0]))}
    dy = _sequence(case, data["dy"])
    leaves = [leaf.requires_grad_() for leaf in (x, *weights.values())]

    def call() -> Any:
        y, _ = forward()
        dx, *grads = torch.autograd.grad(y, leaves, dy)
        return y.detach(), dx, dict(zip(weights, grads, strict=True))

    return {"loop": Variant(call, lambda out: equations.sequence_results(*out))}


def module_variants(case: Case, module: torch.nn.Module, onednn: bool = True) -> dict[str, Variant]:
    build = {"inference": _inference, "train": _train, "fit": _fit}[case.mode]
    return _with_settings(build(case, make_data(case), module), case, onednn)


def _with_settings(found: dict[str, Variant], case: Case, onednn: bool) -> dict[str, Variant]:
    return {name: v._replace(context=partial(settings, case, onednn)) for name, v in found.items()}


def variants(case: Case, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    if case.has_custom_cell:
        return _with_settings(_loop(case, make_data(case)), case, True)
    onednn = (case.cell, case.dtype, case.ragged, case.projection) == ("lstm", "float32", False, 0)
    found = module_variants(case, model_of(case), onednn=not case.projection)
    if onednn and case.shape.layers:
        # oneDNN reorders the weights on every call, which short or wide calls do not repay.
        plain = module_variants(case, model_of(case), onednn=False)
        found["module without oneDNN"] = plain["module"]
    if case.precision == "mixed" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # A module of its own, since a fit changes it.
        own = module_variants(case, model_of(case))["module"]
        found["bfloat16"] = own._replace(context=partial(_in_bfloat16, case))
    return found


@contextmanager
def _in_bfloat16(case: Case) -> Iterator[None]:
    # The weights change between real training steps, so their casts cannot be kept.
    with settings(case, True), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        yield


def _either_way(found: dict[str, Variant], case: Case) -> dict[str, Variant]:
    plain = _with_settings(found, case, onednn=False)
    return _with_settings(found, case, True) | {"module without oneDNN": plain["module"]}


def generation_variants(case: GenerationCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    return _either_way(generation_loops(case, recurrent_module(case.recurrent)), case.recurrent)


def perplexity_variants(case: PerplexityCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    found = {"module": perplexity_call(case, recurrent_module(case.recurrent))}
    return _either_way(found, case.recurrent)


def character_model(text: Text, _: str | None, threads: int) -> Variant:
    torch.set_num_threads(threads)
    module = recurrent_module(TEXT_CASE)
    others = [
        torch.tensor(w, requires_grad=True) for w in (text.embedding, text.head, text.head_bias)
    ]
    embedding, *head = others
    optimizer = torch.optim.Adam(
        [*trainable(module).values(), *others], lr=LEARNING_RATE, fused=True
    )
    validation, *training = (
        [torch.tensor(time_major(tokens)) for tokens in batch]
        for batch in (text.validation, *text.training)
    )
    batches, state = cycle(enumerate(training)), None

    def loss_and_state(x: torch.Tensor, y: torch.Tensor, state: Any) -> tuple:
        outputs, state = module(functional.embedding(x, embedding), state)
        loss = functional.cross_entropy(
            functional.linear(outputs, *head).flatten(0, 1), y.flatten()
        )
        return loss, tuple(part.detach() for part in state)

    def step() -> None:
        nonlocal state
        position, (x, y) = next(batches)
        optimizer.zero_grad()
        loss, state = loss_and_state(x, y, state if position else None)
        loss.backward()
        optimizer.step()

    @torch.inference_mode()
    def validate(_: None) -> Arrays:
        return {"loss": loss_and_state(*validation, None)[0].numpy()}

    return Variant(step, validate)
