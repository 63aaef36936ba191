"""A small causal Transformer in PyTorch: pre-norm blocks with rotary positions."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bench.cases.text import Batch

HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.write = nn.Linear(width, width, bias=False)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        def turned(heads: torch.Tensor) -> torch.Tensor:
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2)

        q, k, v = self.read(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + self.write(seen.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Transformer(nn.Module):
    def __init__(self, tokens: int, layers: int, width: int, context: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.context, self.embedding = context, nn.Embedding(tokens, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tokens))
        angles = torch.outer(torch.arange(context), torch.logspace(0, -3, HEAD_WIDTH // 2))
        self.turns = torch.polar(torch.ones_like(angles), angles)
        self.optimizer = torch.optim.Adam(self.parameters(), fused=True)
        self.size = sum(parameter.numel() for parameter in self.parameters())

    def losses(self, tokens: np.ndarray, following: np.ndarray) -> torch.Tensor:
        x = self.embedding(torch.from_numpy(tokens))
        for block in self.blocks:
            x = block(x, self.turns[: x.shape[1]])
        logits, targets = self.head(x).flatten(0, 1), torch.from_numpy(following).flatten()
        return functional.cross_entropy(logits, targets, reduction="none").view(tokens.shape)

    def learn(self, batch: Batch, lr: float, is_first: bool) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        self.losses(*batch).mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.optimizer.step()

    @torch.inference_mode()
    def validate(self, rows: Batch) -> float:
        """Windows overlap by half, so that each character is scored with some context."""
        x, y = rows
        stride, total = self.context // 2, 0.0
        for first in range(0, x.shape[1], stride):
            window = slice(max(first - stride, 0), first + stride)
            total += self.losses(x[:, window], y[:, window])[:, first - window.start :].sum().item()
        return total / x.size
