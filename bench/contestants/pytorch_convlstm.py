"""A ConvLSTM in PyTorch: in either memory format, with the input's convolution joined to the
state's or hoisted out of the loop."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bench.cases.convlstm import FrameCase
from bench.cases.recurrent import Arrays
from bench.contestants import Variant

FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}
convolve = partial(functional.conv2d, padding="same")


def _level(
    x: torch.Tensor, w_ih: torch.Tensor, w_hh: torch.Tensor, bias: torch.Tensor, batch: int,
    hoist: bool,
) -> torch.Tensor:  # fmt: skip
    """From (time × batch, channels, height, width) to the same, from a zero state."""
    joined = None if hoist else torch.cat([w_ih, w_hh], 1)
    hs, c = [], None
    for step in (convolve(x, w_ih, bias) if hoist else x).split(batch):
        if hoist:
            sums = step + convolve(hs[-1], w_hh) if hs else step
        elif hs:
            sums = convolve(torch.cat([step, hs[-1]], 1), joined, bias)
        else:
            sums = convolve(step, w_ih, bias)
        i, f, g, o = sums.chunk(4, 1)
        new = i.sigmoid() * g.tanh()
        c = new if c is None else torch.addcmul(new, f.sigmoid(), c)
        hs.append(o.sigmoid() * c.tanh())
    return torch.cat(hs)


def _variant(case: FrameCase, layout: torch.memory_format, hoist: bool) -> Variant:
    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=layout) if tensor.ndim == 4 else tensor

    batch, training = case.shape.batch, case.mode == "train"
    weights = {k: laid_out(torch.tensor(w)).requires_grad_() for k, w in case.weights().items()}
    frames = torch.tensor(case.frames()).permute(0, 2, 1, 5, 3, 4).flatten(1, 2)
    x, targets = map(laid_out, frames)

    def call() -> Any:
        y = x
        for level in range(case.shape.layers):
            own = (weights[f"0.{name}_l{level}"] for name in ("weight_ih", "weight_hh", "bias"))
            y = _level(y, *own, batch, hoist)
        y = convolve(y, weights["1.weight"], weights["1.bias"])
        if not training:
            return y, ()
        return y, torch.autograd.grad(functional.mse_loss(y, targets), [*weights.values()])

    def results(output: Any) -> Arrays:
        y = output[0].detach().unflatten(0, (-1, batch)).permute(1, 0, 3, 4, 2)
        return {k: v.numpy() for k, v in zip(["y", *weights], [y, *output[1]], strict=False)}

    return Variant(call, results, partial(torch.inference_mode, not training))


def frame_variants(case: FrameCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    return {
        f"{name}, {'hoisted' if hoist else 'joined'}": _variant(case, layout, hoist)
        for name, layout in FORMATS.items()
        for hoist in (False, True)
    }
