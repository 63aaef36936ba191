"""Tell positive from negative sentences of film reviews, in ten-fold cross-validation.

The folder holds rt-polarity.pos and rt-polarity.neg, the sentence polarity data set v1.0 of Pang
and Lee (2005), from cs.cornell.edu/people/pabo/movie-review-data.
"""

import argparse
from pathlib import Path

from sklearn.model_selection import StratifiedKFold, cross_val_score

from lstmfast.estimators import LSTMClassifier

SETTINGS = {"dropout": 0.5, "pooling": "mean", "epochs": 3}


def read_sentences(folder: Path) -> tuple[list[str], list[str]]:
    sentences, labels = [], []
    for label in ("pos", "neg"):
        # Not splitlines: it would also split at Latin-1's control characters.
        lines = (folder / f"rt-polarity.{label}").read_text("latin-1").strip().split("\n")
        sentences += lines
        labels += [label] * len(lines)
    return sentences, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="two folds of every 20th sentence")
    arguments = parser.parse_args()
    sentences, labels = read_sentences(arguments.folder)
    every, folds = (20, 2) if arguments.quick else (1, 10)

    scores = cross_val_score(
        LSTMClassifier(**SETTINGS, random_state=0),
        sentences[::every],
        labels[::every],
        cv=StratifiedKFold(folds, shuffle=True, random_state=0),
    )
    print(f"accuracy {scores.mean():.3f}, from {scores.min():.3f} to {scores.max():.3f} by fold")


if __name__ == "__main__":
    main()
