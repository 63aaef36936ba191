"""The network of `Seq2Seq` and its beam search in PyTorch, with the same savings.

Values are projected once for each source step, only live steps reach the output layer, and a search
drops the sequences whose result is settled.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.cases.recurrent import LEARNING_RATE
from bench.cases.seq2seq import BEAM_WIDTH, PairsCase
from bench.contestants import Variant

Memory = tuple[Tensor, ...]  # The hidden steps, the keys and the values.


def _lstm(weights: dict[str, Tensor], prefix: str, suffixes: dict[str, str]) -> nn.LSTM:
    """`suffixes` maps the module's own to those in `weights`."""
    first, ways = next(iter(suffixes.values())), 1 + ("_l0_reverse" in suffixes)
    inputs, hidden = (weights[f"{prefix}weight_{kind}{first}"].shape[1] for kind in ("ih", "hh"))
    module = nn.LSTM(inputs, hidden, len(suffixes) // ways, bidirectional=ways == 2)
    for name, parameter in module.named_parameters():
        stem, level, rest = name.partition("_l")
        parameter.data = weights[prefix + stem + suffixes[level + rest]].clone()
        parameter.requires_grad = stem != "bias_hh"
    return module


class Model(nn.Module):
    """Packed input cannot use oneDNN, so without `packed` each direction runs alone, padded."""

    def __init__(self, case: PairsCase, packed: bool) -> None:
        import lstmfast as lf  # Only here, so that the other benchmarks of PyTorch do not load it.

        super().__init__()
        source = case.model()
        weights = lf.to_torch_state_dict(source)
        self.attention, self.end, self.packed = source.attention, source.end_token, packed
        self.letters, self.embedding = (
            nn.Embedding.from_pretrained(weights[f"{name}.weight"], freeze=False)
            for name in ("encoder.0", "embedding")
        )
        ways = [
            f"_l{k}{way}" for k in range(source.encoder[1].num_layers) for way in ("", "_reverse")
        ]
        groups = [{way: way for way in ways}] if packed else [{"_l0": way} for way in ways]
        self.encoder = nn.ModuleList(_lstm(weights, "encoder.1.", group) for group in groups)
        self.decoder = _lstm(weights, "decoder.", {"_l0": "_l0"})
        for name in ("bridge", "key", "query", "score", "value", "mix", "output"):
            part: nn.Module = nn.Identity()
            if own := {k[len(name) + 1 :]: w for k, w in weights.items() if k.startswith(name)}:
                part = nn.Linear(*own["weight"].shape[::-1], bias="bias" in own)
                part.load_state_dict(own)
            self.add_module(name, part)

    def encode(self, x: Tensor, lengths: Tensor) -> tuple[Memory, tuple[Tensor, Tensor]]:
        m, rows, steps = self.letters(x.T), torch.arange(len(x)), torch.arange(x.shape[1])[:, None]
        hidden = steps >= lengths
        if self.packed:
            # One sequence has no padding.
            m = m if len(x) == 1 else pack_padded_sequence(m, lengths, enforce_sorted=False)
            m = self.encoder[0](m)[0]
            m = m if len(x) == 1 else pad_packed_sequence(m)[0]
        else:
            mirror = (torch.where(hidden, steps, lengths - 1 - steps) * len(x) + rows).flatten()

            def flip(values: Tensor) -> Tensor:
                return values.flatten(0, 1).index_select(0, mirror).view_as(values)

            for forward, reverse in zip(self.encoder[::2], self.encoder[1::2], strict=True):
                m = torch.cat([forward(m)[0], flip(reverse(flip(m))[0])], 2)
        h, c = self.bridge(torch.cat([m[0], m[lengths - 1, rows]], 1))[None].chunk(2, 2)
        m = m.transpose(0, 1).contiguous()
        memory = (hidden.T[:, None], self.key(m), self.value(m)) if self.attention else ()
        return memory, (h.contiguous(), c.contiguous())

    def attend(self, h: Tensor, memory: Memory) -> Tensor:
        """From and to (batch, steps or hypotheses, hidden)."""
        if not memory:
            return self.mix(h)
        hidden, keys, values = memory
        if self.attention == "additive":
            scores = self.score((self.query(h)[:, :, None] + keys[:, None]).tanh_())[..., 0]
        else:
            scores = h @ keys.mT
        return torch.baddbmm(self.mix(h), scores.masked_fill(hidden, -math.inf).softmax(2), values)

    def loss(self, x: Tensor, lengths: Tensor, y: Tensor, target_lengths: Tensor) -> Tensor:
        memory, state = self.encode(x, lengths)
        steps = torch.arange(y.shape[1] + 1) - target_lengths[:, None]
        labels = functional.pad(y, (0, 1)).masked_fill(steps >= 0, self.end)
        h = self.decoder(self.embedding(labels.roll(1, 1).T), state)[0].transpose(0, 1)
        live = (steps <= 0).flatten().nonzero()[:, 0]
        mixed = self.attend(h.contiguous(), memory).flatten(0, 1).index_select(0, live)
        return functional.cross_entropy(self.output(mixed.tanh()), labels.flatten()[live])

    def search(self, x: Tensor, lengths: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
        """Each sequence's best score, and its tokens followed by end tokens."""
        memory, (h, c) = self.encode(x, lengths)
        state, decoder = (h[0], c[0]), self.decoder
        table = functional.linear(self.embedding.weight, decoder.weight_ih_l0, decoder.bias_ih_l0)
        best, outputs = torch.full((len(x),), -math.inf), torch.full((len(x), max_length), self.end)
        rows, scores = torch.arange(len(x)), torch.zeros(len(x), 1)
        prefixes = torch.full((len(x), 1), self.end)
        for length in range(max_length + 1):
            sums = table.index_select(0, prefixes[:, -1]).addmm_(state[0], decoder.weight_hh_l0.T)
            i, f, g, o = sums.chunk(4, 1)
            c = torch.addcmul(f.sigmoid() * state[1], i.sigmoid(), g.tanh())
            h = o.sigmoid() * c.tanh()
            logits = self.output(self.attend(h.view(*scores.shape, -1), memory).tanh_())
            totals = logits.log_softmax(2).add_(scores[..., None])
            if length == max_length:
                totals[..., :-1] = -math.inf
            first = torch.arange(len(rows))[:, None] * scores.shape[1]
            scores, chosen = totals.flatten(1).topk(BEAM_WIDTH)
            parents, tokens = first + chosen // (self.end + 1), chosen % (self.end + 1)
            if (ended := tokens == self.end).any():
                score, place = scores.masked_fill(~ended, -math.inf).max(1)
                better = (score > best[rows]).nonzero()[:, 0]
                best[rows[better]] = score[better]
                outputs[rows[better], :length] = prefixes[parents[better, place[better]], 1:]
                scores.masked_fill_(ended, -math.inf)
                still = (scores.amax(1) > best[rows]).nonzero()[:, 0]
                if not len(still):
                    break
                if len(still) < len(rows):
                    rows, scores, parents, tokens, *memory = (
                        part.index_select(0, still)
                        for part in (rows, scores, parents, tokens, *memory)
                    )
            *state, prefixes = (
                part.index_select(0, parents.flatten()) for part in (h, c, prefixes)
            )
            prefixes = torch.cat([prefixes, tokens.view(-1, 1)], 1)
        return best, outputs


@contextmanager
def _settings(case: PairsCase, onednn: bool) -> Iterator[None]:
    torch.backends.mkldnn.enabled = onednn
    with torch.inference_mode(case.mode == "beam"):
        yield


def _variant(case: PairsCase, packed: bool, onednn: bool) -> Variant:
    model, context = Model(case, packed), partial(_settings, case, onednn)
    batches = [{k: torch.tensor(array) for k, array in own.items()} for own in case.batches()]
    if case.mode == "beam":
        return Variant(
            lambda: [model.search(own["x"], own["lengths"], case.longest) for own in batches],
            lambda found: {"scores": np.concatenate([scores for scores, _ in found])},
            context,
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=LEARNING_RATE, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model.loss(**batches[0])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def results(loss: Tensor) -> dict[str, np.ndarray]:
        tables = {"encoder.0.weight": model.letters, "embedding_weight": model.embedding}
        return {"loss": loss.numpy()} | {k: part.weight.grad.numpy() for k, part in tables.items()}

    return Variant(step, results, context)


def seq2seq_variants(case: PairsCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    return {
        "packed": _variant(case, packed=True, onednn=True),
        "packed without oneDNN": _variant(case, packed=True, onednn=False),
        "padded": _variant(case, packed=False, onednn=True),
    }
