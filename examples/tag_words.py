"""Tag each word with its part of speech, beside the tag that the word has most often.

The two files are CoNLL-U, plain or .gz, such as en_ewt-ud-dev.conllu and en_ewt-ud-test.conllu
from the English Web Treebank at github.com/UniversalDependencies/UD_English-EWT.
"""

import argparse
import gzip
from collections import Counter
from itertools import chain
from pathlib import Path

from lstmfast.estimators import LSTMTagger

SETTINGS = {"dropout": 0.5, "epochs": 20, "crf": True}

Sentences = list[list[str]]


def read_conllu(path: Path) -> tuple[Sentences, Sentences]:
    """Each sentence's words, and their universal tags."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        blocks = file.read().strip().split("\n\n")
    words, tags = [], []
    for block in blocks:
        # Comments, and rows like 3-4 for contractions, are not words.
        rows = [row for line in block.split("\n") if (row := line.split("\t"))[0].isdigit()]
        words.append([row[1] for row in rows])
        tags.append([row[3] for row in rows])
    return words, tags


def most_frequent_tag_accuracy(
    training: tuple[Sentences, Sentences], test: tuple[Sentences, Sentences]
) -> float:
    """An unseen word gets the most frequent tag of all."""
    pairs, test_pairs = (
        list(zip(chain(*words), chain(*tags), strict=True)) for words, tags in (training, test)
    )
    usual = dict(pair for pair, _ in reversed(Counter(pairs).most_common()))
    fallback = Counter(tag for _, tag in pairs).most_common(1)[0][0]
    return sum(usual.get(word, fallback) == tag for word, tag in test_pairs) / len(test_pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--quick", action="store_true", help="train for one epoch only")
    arguments = parser.parse_args()
    training, test = read_conllu(arguments.training), read_conllu(arguments.test)

    settings = SETTINGS | ({"epochs": 1} if arguments.quick else {})
    tagger = LSTMTagger(**settings, random_state=0, verbose=True).fit(*training)
    print(f"most frequent tag: accuracy {most_frequent_tag_accuracy(training, test):.4f}")
    print(f"LSTMTagger: accuracy {tagger.score(*test):.4f}")
    sentence = "They can fish in the lake ."
    print(*map("{}/{}".format, sentence.split(), tagger.predict([sentence])[0]))


if __name__ == "__main__":
    main()
