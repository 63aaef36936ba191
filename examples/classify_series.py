"""Classify time series with the defaults, then save the classifier and use it from its file.

The folder is a data set of the UCR or UEA archive (timeseriesclassification.com), such as
JapaneseVowels with its JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts.
"""

import argparse
import tempfile
from pathlib import Path

from sklearn.metrics import classification_report
from ts_files import read_ts

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="train for three epochs only")
    arguments = parser.parse_args()
    X, y = read_ts(arguments.folder, "TRAIN")
    X_test, y_test = read_ts(arguments.folder, "TEST")

    classifier = LSTMClassifier(epochs=3 if arguments.quick else "auto", random_state=0).fit(X, y)
    print(classifier.model_)

    with tempfile.TemporaryDirectory() as folder:
        lf.save(classifier, Path(folder, "classifier.safetensors"))
        loaded = lf.load(Path(folder, "classifier.safetensors"))
    print(classification_report(y_test, loaded.predict(X_test), digits=3, zero_division=0))


if __name__ == "__main__":
    main()
