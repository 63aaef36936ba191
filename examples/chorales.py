"""Predict each chord of Bach's chorales from those before it, and sample a new piece.

The data is JSB Chorales, in the split of Boulanger-Lewandowski, Bengio and Vincent (2012), as
published by Cheng-Zhi Anna Huang: jsb-chorales-quarter.json in
https://github.com/czhuang/JSB-Chorales-dataset. The score is the negative log-likelihood of a
quarter note's 88 keys, averaged over every step but each chorale's first.
"""

import json

import numpy as np
from experiment import data_parser, read_data_options
from matplotlib.figure import Figure

import lstmfast as lf

KEYS, LOWEST_PITCH, UNITS = 88, 21, 256
LOSS = "binary_cross_entropy"


def piano_roll(chorale: list[list[int]]) -> np.ndarray:
    roll = np.zeros((len(chorale), KEYS), np.float32)
    for step, chord in zip(roll, chorale, strict=True):
        step[np.array(chord, int) - LOWEST_PITCH] = 1
    return roll


def shifted(rolls: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    return [roll[:-1] for roll in rolls], [roll[1:] for roll in rolls]


def compose(model: lf.Layer, opening: np.ndarray, steps: int, temperature: float) -> np.ndarray:
    """Each key is a draw of its own, given the chords before."""
    rng, stream, roll = np.random.default_rng(0), model.stream(), list(opening)
    logits = stream.run(opening)[-1]
    while len(roll) < steps:
        roll.append(logits > temperature * rng.logistic(size=KEYS))
        logits = stream.step(roll[-1])
    return np.array(roll)


def draw(rolls: dict[str, np.ndarray]) -> Figure:
    figure = Figure((8, 4.5), layout="constrained")
    for axes, (title, roll) in zip(figure.subplots(2, sharex=True), rolls.items(), strict=True):
        extent = (0, len(roll), LOWEST_PITCH - 0.5, LOWEST_PITCH + KEYS - 0.5)
        axes.imshow(roll.T, cmap="Greys", origin="lower", aspect="auto", extent=extent)
        axes.set(title=title, ylabel="MIDI pitch", ylim=(40, 98))
    axes.set_xlabel("quarter notes")
    return figure


def main() -> None:
    parser = data_parser(__doc__, "jsb-chorales-quarter.json", epochs=40)
    parser.add_argument("--test", action="store_true", help="score the test set too")
    options = read_data_options(parser)
    splits = json.loads(options.data.read_text(encoding="utf-8"))
    rolls = {name: list(map(piano_roll, splits[name])) for name in ("train", "valid", "test")}

    # Starting from how often each key sounds spares the first epochs from learning it.
    share = np.concatenate(rolls["train"]).mean(axis=0).clip(1e-5, 0.5)
    output = lf.Dense(UNITS, KEYS, seed=1)
    output.load_parameters(output.parameters() | {"bias": np.log(share / (1 - share))})
    model = lf.Sequential(
        lf.LSTM(KEYS, UNITS, recurrent_dropout=0.4, seed=0), lf.Dropout(0.4), output
    )
    rate = lf.schedules.Cosine(5e-3, options.epochs * (len(rolls["train"]) // 8 + 1))
    lf.fit(
        model, *shifted(rolls["train"]), loss=LOSS, epochs=options.epochs, batch_size=8, seed=0,
        optimizer=lf.Adam(model, rate, weight_decay=0.1, decoupled=True),
        validation_data=shifted(rolls["valid"]), callbacks=[lf.EarlyStopping(patience=15)],
        steps_per_epoch=2 if options.quick else None,
    )  # fmt: skip
    for name in ["valid", "test"] if options.test else ["valid"]:
        print(f"{name} NLL: {KEYS * lf.evaluate(model, *shifted(rolls[name]), loss=LOSS):.3f} nats")

    bach = rolls["valid"][0]
    piece = compose(model, bach[:4], len(bach), temperature=0.7)
    chords = [(LOWEST_PITCH + np.flatnonzero(step)).tolist() for step in piece]
    (options.output / "chorale.json").write_text(json.dumps(chords))
    figure = draw({"a held-out chorale": bach, "sampled from its first four chords": piece})
    figure.savefig(options.output / "chorales.png")


if __name__ == "__main__":
    main()
