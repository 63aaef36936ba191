"""A character model of Shakespeare with tied embeddings: its perplexity, and a sample.

The data is "tiny Shakespeare", public-domain text compiled by Andrej Karpathy:
data/tinyshakespeare/input.txt in https://github.com/karpathy/char-rnn. Its last tenth is held out.
"""

import math
import sys
from collections.abc import Iterator

import numpy as np
from demo import ROWS, WINDOW, as_rows, read_text, tokenize
from experiment import data_parser, read_data_options

import lstmfast as lf

UNITS = 256


def main() -> None:
    options = read_data_options(data_parser(__doc__, "input.txt, or any UTF-8 text", epochs=4))
    alphabet, tokens = tokenize(read_text(options.data))
    tokens = tokens[: 2 * ROWS * WINDOW] if options.quick else tokens
    training, held_out = np.split(tokens, [round(0.9 * len(tokens))])

    def text(epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each epoch cuts its rows and windows at other places."""
        yield as_rows(np.roll(training, np.random.default_rng(epoch).integers(len(training))))

    model = lf.Sequential(
        lf.Embedding(len(alphabet), UNITS, std=0.1, seed=0),
        lf.LSTM(UNITS, UNITS, num_layers=2, dropout=0.1, seed=1),
        lf.Dropout(0.1),
        lf.TiedDense(UNITS, len(alphabet)),
    )
    updates = options.epochs * math.ceil(len(training) / ROWS / WINDOW)
    rate = lf.schedules.Cosine(5e-3, updates, warmup=updates // 50)
    history = lf.fit(
        model, text, loss="cross_entropy", epochs=options.epochs, truncate=WINDOW, seed=0,
        optimizer=lf.Adam(model, rate, weight_decay=0.1, decoupled=True, clip_norm=1.0),
        validation_data=as_rows(held_out),
    )  # fmt: skip
    lf.plots.history(history).savefig(options.output / "shakespeare.png")
    lf.save(model, options.output / "shakespeare.safetensors")

    perplexity = lf.perplexity(model, held_out)
    print(
        f"validation loss {math.log(perplexity):.3f} nats a character, perplexity {perplexity:.2f}"
    )
    for precision in ("int16", "int8"):
        change = math.log(lf.perplexity(lf.quantize(model, precision), held_out) / perplexity)
        print(f"in {precision} the loss moves by {change:+.6f}")
    sample = lf.generate(model, held_out[:WINDOW], 500, temperature=0.8, top_p=0.95, seed=0)
    sys.stdout.reconfigure(errors="replace")
    print("\n" + "".join(alphabet[token] for token in sample))


if __name__ == "__main__":
    main()
