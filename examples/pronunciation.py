"""From spelling to phonemes with an encoder and a decoder, with attention and without.

The data is the CMU Pronouncing Dictionary (Carnegie Mellon University, BSD-style licence): the file
cmudict.dict of https://github.com/cmusphinx/cmudict. Stress marks are dropped. Words are split into
training, validation and test, with all of a word's pronunciations on one side, and an output counts
as right if it is any of them.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np

import lstmfast as lf

Lexicon = dict[str, list[tuple[str, ...]]]

LETTERS = "abcdefghijklmnopqrstuvwxyz'"
BATCH_SIZE, MAX_PHONEMES = 128, 40


def read_lexicon(path: Path) -> Lexicon:
    """Leaves out the few entries with digits, dots or hyphens."""
    lexicon: Lexicon = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        if entry := re.match(rf"([{LETTERS}]+)(?:\(\d+\))?\s+([A-Z][A-Z\d ]*)", line):
            sounds = tuple(re.findall("[A-Z]+", entry[2]))
            if sounds not in lexicon.setdefault(entry[1], []):
                lexicon[entry[1]].append(sounds)
    return lexicon


def phonemes_of(lexicon: Lexicon) -> list[str]:
    return sorted({sound for own in lexicon.values() for sounds in own for sound in sounds})


def shuffled_words(lexicon: Lexicon) -> list[str]:
    return np.random.default_rng(0).permutation(sorted(lexicon)).tolist()


def spell(word: str) -> np.ndarray:
    return np.array([LETTERS.index(letter) for letter in word])


def pairs(lexicon: Lexicon, words: list[str], phonemes: list[str]) -> tuple[list, list]:
    entries = [(word, sounds) for word in words for sounds in lexicon[word]]
    return (
        [spell(word) for word, _ in entries],
        [np.array([phonemes.index(sound) for sound in sounds]) for _, sounds in entries],
    )


def build(attention: str, num_phonemes: int, options: argparse.Namespace) -> lf.Seq2Seq:
    rng, hidden, dropout = np.random.default_rng(0), options.hidden, options.dropout
    encoder = lf.Sequential(
        lf.Embedding(len(LETTERS), 64, seed=rng),
        lf.LSTM(64, hidden // 2, 2, bidirectional=True, dropout=dropout, seed=rng),
    )
    decoder, kind = lf.LSTM(64, hidden, seed=rng), None if attention == "none" else attention
    return lf.Seq2Seq(encoder, decoder, num_phonemes, attention=kind, dropout=dropout, seed=rng)


def word_error(
    model: lf.Seq2Seq, lexicon: Lexicon, words: list[str], phonemes: list[str], beam_width: int
) -> float:
    found = model.decode(list(map(spell, words)), max_length=MAX_PHONEMES, beam_width=beam_width)
    spoken = (tuple(phonemes[token] for token in tokens) for tokens in found.tokens)
    return np.mean([own not in lexicon[word] for word, own in zip(words, spoken, strict=True)])


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dictionary", type=Path, help="the path of cmudict.dict")
    kinds = ["additive", "dot", "bilinear", "none"]
    add("--attention", nargs="+", choices=kinds, default=["additive", "none"])
    add("--epochs", type=int, default=5)
    add("--hidden", type=int, default=256, help="the decoder's width (%(default)s)")
    add("--dropout", type=float, default=0.1)
    add("--lr", type=float, default=0.005)
    add("--beam-width", type=int, default=5)
    add("--test", action="store_true", help="score the test words too, once settings are final")
    add("--quick", action="store_true", help="a few words and a tiny model, to see that it runs")
    add("--output", type=Path, default="build", help="the folder for the models and the plots")
    options = parser.parse_args()
    if not options.dictionary.is_file():
        parser.error(f"dictionary must be a file, got {options.dictionary}")
    if options.quick:
        options.epochs, options.hidden = 1, 16
    return options


def main() -> None:
    options = read_options()
    lexicon = read_lexicon(options.dictionary)
    if len(lexicon) < 20:
        raise SystemExit(f"{options.dictionary} needs 20 lines like 'cat K AE1 T', or more")
    phonemes, words = phonemes_of(lexicon), shuffled_words(lexicon)
    words = words[:500] if options.quick else words
    tenth = len(words) // 10
    test, validation, train = words[:tenth], words[tenth : tenth * 3 // 2], words[tenth * 3 // 2 :]
    print(f"{len(train)} words to train on, {len(validation)} to validate, {len(test)} to test")
    x, y = pairs(lexicon, train, phonemes)
    options.output.mkdir(parents=True, exist_ok=True)

    for attention in options.attention:
        model, began = build(attention, len(phonemes), options), time.process_time()
        updates = options.epochs * -(-len(x) // BATCH_SIZE)
        rate = lf.schedules.Cosine(options.lr, updates, warmup=updates // 30)
        history = lf.fit(
            model, x, y, loss="cross_entropy", validation_data=pairs(lexicon, validation, phonemes),
            optimizer=lf.Adam(model, lr=rate, clip_norm=1.0), epochs=options.epochs,
            batch_size=BATCH_SIZE, seed=0,
        )  # fmt: skip
        seconds, loss = time.process_time() - began, history["val_loss"][-1]
        print(f"attention {attention}: {seconds:.0f} CPU seconds, validation loss {loss:.4f}")
        lf.save(model, options.output / f"pronunciation_{attention}.safetensors")
        for name, own in [("validation", validation), ("test", test)][: 1 + options.test]:
            greedy, beam = (
                word_error(model, lexicon, own, phonemes, width)
                for width in (1, options.beam_width)
            )
            print(f"  {name} word error: {greedy:.1%} greedy, {beam:.1%} with a beam", flush=True)
        if model.attention:
            word = max(validation[:20], key=len)
            tokens = model.decode(spell(word), max_length=MAX_PHONEMES).tokens
            weights = model.attention_weights(spell(word), tokens)
            figure = lf.plots.attention(weights, word, [phonemes[token] for token in tokens])
            figure.savefig(options.output / f"pronunciation_{attention}.png", dpi=80)


if __name__ == "__main__":
    main()
