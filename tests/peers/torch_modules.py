"""PyTorch modules as people write them, each with a function that draws its arguments."""

import math

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
rnn = nn.utils.rnn


def frames(batch, time):
    return (torch.randn(batch, time, 3),)


def tokens_and_lengths(batch, time):
    lengths = torch.randint(1, time + 1, (batch,))
    lengths[batch // 2] = time
    return torch.randint(1, 11, (batch, time)) * (torch.arange(time) < lengths[:, None]), lengths


class LastState(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, 2, batch_first=True, dropout=0.3)
        self.drop, self.head = nn.Dropout(), nn.Linear(8, 1)

    def forward(self, x):
        h0 = torch.zeros(2, x.size(0), 8).to(x.device)
        _, (h, _) = self.lstm(x, (h0, h0.clone()))
        return self.head(self.drop(h[-1])).squeeze()


class Attention(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=True, bidirectional=True)
        self.score = nn.Sequential(nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        self.head, self.temperature = nn.Linear(16, 2), nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        y, _ = self.lstm(x)
        weights = F.softmax(self.score(y) / self.temperature, dim=1)
        context = torch.bmm(weights.transpose(1, 2), y).squeeze(1)
        return {"logits": self.head(context), "weights": weights}


class SelfAttention(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("positions", torch.randn(1, 64, 8))

    def forward(self, x):
        y = self.gru(x)[0] * math.sqrt(8) + self.positions[:, : x.size(1)]
        return self.attention(y, y, y, need_weights=False)[0].mean(1)


class ConvolutionsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d((2, 1))
        )
        self.features[1].running_mean.normal_()
        self.lstm, self.head = nn.LSTM(12, 8), nn.Linear(8, 5)

    @staticmethod
    def draw(batch, time):
        return (torch.randn(batch, 1, 6, time),)

    def forward(self, image):
        y = self.features(image)
        batch, channels, height, width = y.size()
        y = y.view(batch, channels * height, width).permute(2, 0, 1)
        return F.log_softmax(self.head(self.lstm(y)[0]), dim=2)


class Residual(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 8, 3, padding=1))
        self.layers = nn.ModuleList([nn.GRU(8, 8, batch_first=True) for _ in range(3)])
        self.norms = nn.ModuleList([nn.LayerNorm(8) for _ in range(3)])

    def forward(self, x):
        x = F.gelu(self.conv(x.transpose(1, 2))).transpose(1, 2)
        for layer, norm in zip(self.layers, self.norms):  # noqa: B905
            x = norm(x + layer(x)[0])
        return x[:, -1, :] + F.max_pool1d(x.transpose(1, 2), x.size(1)).squeeze(2)


class Packed(nn.Module):
    draw = staticmethod(tokens_and_lengths)

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(16, 2)
        self.lstm = nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True)

    def encode(self, text, lengths):
        x = self.embedding(text)
        return self.lstm(rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))

    def forward(self, text, lengths):
        _, (h, _) = self.encode(text, lengths)
        return self.head(torch.cat([h[-2], h[-1]], dim=1))


class MaskedAttention(Packed):
    def forward(self, text, lengths):
        y, _ = rnn.pad_packed_sequence(self.encode(text, lengths)[0], batch_first=True)
        is_padding = torch.arange(y.size(1))[None] >= lengths[:, None]
        weights = self.head(y)[..., 0].masked_fill(is_padding, -math.inf).softmax(1)
        return (y * weights[..., None]).sum(1), y[torch.arange(y.size(0)), lengths - 1]


class Tagger(Packed):
    def forward(self, text, lengths):
        return self.head(rnn.pad_packed_sequence(self.encode(text, lengths)[0], True)[0])


class PaddedMean(Tagger):
    def forward(self, text, lengths):
        return super().forward(text, lengths).mean(1)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.rnn, self.decoder = nn.Embedding(11, 8), nn.LSTM(8, 8), nn.Linear(8, 11)
        self.decoder.weight = self.encoder.weight

    @staticmethod
    def draw(batch, time):
        return torch.randint(11, (time, batch)), tuple(torch.randn(2, 1, batch, 8))

    def forward(self, tokens, hidden=None, log=True):
        y, hidden = self.rnn(self.encoder(tokens), hidden)
        y = self.decoder(y).view(-1, 11)
        return y.log_softmax(1) if log else y, hidden


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.GRU(3, 4, batch_first=True), nn.RNN(6, 3, batch_first=True)

    @staticmethod
    def draw(batch, time):
        return torch.randn(batch, time, 3), torch.randn(batch, 2)

    def forward(self, x, static):
        code = torch.cat([self.encoder(x)[1].squeeze(0), static], 1)
        return self.decoder(code.unsqueeze(1).repeat(1, x.shape[1], 1))[0]


class CellLoop(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.LSTMCell(3, 8), nn.GRUCell(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        h, c, g = x.new_zeros(x.size(0), 8), x.new_zeros(x.size(0), 8), x.new_zeros(x.size(0), 8)
        outputs = []
        for t in range(x.size(1)):
            h, c = self.first(x[:, t, :], (h, c))
            g = self.second(h, g)
            outputs.append(self.head(g))
        return torch.stack(outputs, dim=1), c


class Unbound(CellLoop):
    def forward(self, x):
        h = c = torch.zeros(x.size(0), 8)
        outputs = [h]
        for step in x.unbind(1):
            h, c = self.first(step, (h, c))
            outputs += [h]
        return torch.cat(outputs, dim=-1)


class WithoutFirstState(CellLoop):
    def forward(self, x):
        state = None
        for step in x.split(1, dim=1):
            state = self.first(step.squeeze(1), state)
        return self.head(state[0])


class BothWays(CellLoop):
    def forward(self, x):
        state, forward, h, backward = None, [], None, []
        for step in x.transpose(0, 1):
            state = self.first(step, state)
            forward.append(state[0])
        for t in reversed(range(len(forward))):
            h = self.second(forward[t], h)
            backward.insert(0, h)
        return torch.stack([self.head(a + b) for a, b in zip(forward, backward, strict=True)])


class Assigning(CellLoop):
    def forward(self, x):
        state, y, total = None, torch.ones(x.size(0), x.size(1) + 1, 8), 0
        for t in range(x.size(1)):
            state = self.first(x[:, t], state)
            y[:, t + 1, :] = state[0]
            total += state[1]
        return self.head(y), total


class OwnCell(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 3, stride=2, padding=1)
        self.layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(2)])
        self.norm, self.start = nn.LayerNorm(8), nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = self.conv(x.transpose(1, 2)).transpose(1, 2)
        for layer in self.layers:
            h, outputs = self.start.expand(len(x), -1), []
            for t in range(x.shape[1]):
                z, n = self.norm(layer(torch.cat([x[:, t : t + 1].squeeze(1), h], 1))).chunk(2, 1)
                h = torch.lerp(h, n.tanh(), z.sigmoid())
                outputs.append(h.unsqueeze(1))
            x = torch.cat(outputs, 1)
        return x


class Decoder(nn.Module):
    draw = staticmethod(frames)

    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.GRU(3, 4, batch_first=True), nn.RNNCell(7, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        memory, h = self.encoder(x)
        h, y, outputs = h[0], x[:, -1], torch.zeros_like(x)
        for t in range(x.size(1)):
            weights = (memory @ h[..., None]).softmax(1)
            h = self.cell(torch.cat([y, (weights * memory).sum(1)], 1), h)
            outputs[:, t] = y = self.head(h)
        return outputs


class OneSentence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(11, 4), nn.LSTM(4, 6), nn.Linear(6, 3)

    @staticmethod
    def draw(_, time):
        return (torch.randint(11, (time,)),)

    def forward(self, sentence):
        y, _ = self.lstm(self.embedding(sentence).view(len(sentence), 1, -1))
        return self.head(y.view(len(sentence), -1)) / len(sentence)


LOOPS = [CellLoop, Unbound, WithoutFirstState, BothWays, Assigning, OwnCell]
MODULES = [
    *(LastState, Attention, SelfAttention, ConvolutionsFirst, Residual),
    *(Packed, MaskedAttention, LanguageModel, Autoencoder, OneSentence, *LOOPS, Decoder),
]
