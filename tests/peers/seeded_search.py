"""Holds an importer to "matches or refuses" on seeded random models.

LSTMFAST_EXAMPLES sets the number of models for each test. A failure lists their seeds.
"""

import collections
import os
import warnings

from support import assert_close, generator


def verdict(convert, compare, tolerance=2e-5):
    """`compare(model)` gives pairs of our output and the source's."""
    try:
        model = convert()
    except ValueError:
        return "refused"
    for ours, theirs in compare(model):
        assert_close(ours, theirs, tolerance)
    return "matched"


def search(attempt, count, least_share):
    """`attempt(rng)` yields a verdict on each import of one model."""
    verdicts, faults = collections.Counter(), []
    for seed in range(int(os.environ.get("LSTMFAST_EXAMPLES", "0")) or count):
        try:
            with warnings.catch_warnings(action="ignore"):
                verdicts.update(attempt(generator("model", seed)))
        except Exception as error:
            faults.append(f"seed {seed}: {error!r:.300}")
    print(dict(verdicts))
    assert not faults, "\n".join(faults)
    assert verdicts["matched"] >= least_share * verdicts.total() > 0


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def sometimes(rng, share=0.25):
    return bool(rng.random() < share)
