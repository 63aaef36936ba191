"""The examples in docstrings run, and print what they show."""

import doctest
import importlib
from pathlib import Path

import pytest

import lstmfast as lf

PACKAGE = Path(lf.__file__).parent
PEERS = ("torch", "onnx", "keras")


def modules_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>>" in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            needs_peer = any(peer in name for peer in PEERS)
            yield pytest.param(
                name.removesuffix(".__init__"), marks=[pytest.mark.peer] * needs_peer
            )


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstring_examples(name, tmp_path, monkeypatch):
    for peer in PEERS:
        if peer in name:
            pytest.importorskip(peer)
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
