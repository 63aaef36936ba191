"""A pytest plugin for emulators, which are too slow for every case of every test.

`python -m pytest -p tools.sample_cases --cases 8` takes the same sample in every run.
"""

import collections
import random

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases", type=int, default=8, help="the most cases to run of each test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for name, group in cases.items():
        surplus = max(len(group) - config.getoption("cases"), 0)
        left_out.update(random.Random(name).sample(group, surplus))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
