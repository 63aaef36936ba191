"""Train a Seq2Seq and search with it, beside the same model and the same search in PyTorch.

By default the weights and tokens are random, and no hypothesis ends before the longest target does.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lstmfast as lf
from bench.arena import Arena, Entry, add_timing_arguments
from bench.contestants import OURS
from bench.pairs import PairsCase
from bench.report import describe_machine, microseconds, print_row, times, write_json
from examples import pronunciation
from lstmfast.checks import pad

NAMES = (OURS, "pytorch")
TARGETS = {"train": 2, "beam": 5}


class Size(NamedTuple):
    batch: int
    shortest: int
    longest: int
    tokens: int
    hidden: int


SIZES = {
    "tiny": Size(3, 1, 4, 7, 8),
    "small": Size(64, 3, 12, 40, 64),
    "words": Size(128, 3, 12, 40, 256),
    "sentences": Size(32, 8, 30, 2000, 256),
}
# (the row's title, the model, sources, targets, the most tokens to decode)
Task = tuple[str, lf.Seq2Seq, list[np.ndarray], list[np.ndarray], int]


def random_task(name: str, attention: str) -> Task:
    size, rng = SIZES[name], np.random.default_rng(0)
    encoder = lf.Sequential(
        lf.Embedding(size.tokens, 64, seed=rng),
        lf.LSTM(64, size.hidden // 2, 2, bidirectional=True, seed=rng),
    )
    decoder, kind = lf.LSTM(64, size.hidden, seed=rng), None if attention == "none" else attention
    model = lf.Seq2Seq(encoder, decoder, size.tokens, attention=kind, seed=rng)
    weights = model.parameters()
    ends_late = weights["output_bias"] - 10 * (np.arange(size.tokens + 1) == model.end_token)
    model.load_parameters(weights | {"output_bias": ends_late})
    lengths = rng.integers(size.shortest, size.longest + 1, (2, size.batch))
    x, y = ([rng.integers(size.tokens, size=n) for n in own] for own in lengths)
    return f"{name}, {attention}", model, x, y, size.longest


def trained_task(model_file: Path, dictionary: Path) -> Task:
    lexicon, model = pronunciation.read_lexicon(dictionary), lf.load(model_file)
    words = pronunciation.shuffled_words(lexicon)[: pronunciation.BATCH_SIZE]
    x, y = pronunciation.pairs(lexicon, words, pronunciation.phonemes_of(lexicon))
    return "trained", model, x[: len(words)], y[: len(words)], pronunciation.MAX_PHONEMES


def cases_of(task: Task, stem: Path) -> Iterator[tuple[str, PairsCase]]:
    title, model, x, y, max_length = task
    files = f"{stem}.safetensors", f"{stem}.npz"
    lf.save(model, files[0])
    names = ("x", "lengths", "y", "target_lengths")
    np.savez(files[1], **dict(zip(names, (*pad("x", x), *pad("y", y)), strict=True)))
    for mode, batch, count in [("train", len(x), len(x)), ("beam", len(x), len(x)), ("beam", 1, 8)]:
        # A trained model may have dropout, whose masks the contestants could not share.
        if mode == "beam" or not model.config()["dropout"]:
            case = PairsCase(mode, *files, batch, min(count, len(x)), max_length)
            yield f"{title}: {mode} {case.count} by {batch}", case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.seq2seq", description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="*", choices=SIZES, default=list(SIZES)[1:])
    add(
        "--attention",
        nargs="+",
        choices=["additive", "dot", "bilinear", "none"],
        default=["bilinear"],
    )
    add("--trained", nargs=2, type=Path, metavar=("MODEL", "DICTIONARY"),
        help="also search with a model that examples/pronunciation.py saved")  # fmt: skip
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    tasks = [random_task(name, kind) for name in arguments.sizes for kind in arguments.attention]
    tasks += [trained_task(*arguments.trained)] if arguments.trained else []
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        cases = [c for k, task in enumerate(tasks) for c in cases_of(task, Path(folder, str(k)))]
        for threads in arguments.threads:
            with Arena(NAMES, threads, arguments.seconds, arguments.repeats) as arena:
                machine = describe_machine(arena)
                print_row(f"{threads} thread(s), µs a call", *NAMES, "over pytorch", "target")
                for title, case in cases:
                    timings = arena.race({name: Entry(name, case) for name in NAMES})
                    ratio = timings["pytorch"].median / timings[OURS].median
                    spent = map(microseconds, timings.values())
                    print_row(title, *spent, times(ratio), times(TARGETS[case.mode]))
                    rows.append(
                        {"case": title, "threads": threads, "timings": timings, "ratio": ratio}
                    )
    write_json(arguments.json, machine=machine, results=rows)


if __name__ == "__main__":
    main()
