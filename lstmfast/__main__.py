"""The command line: `python -m lstmfast check FILE.onnx`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from .extras import require


def _named(text: str) -> tuple[str, Any]:
    """NAME=1,576 gives a list, and NAME=16000 a number."""
    name, _, numbers = text.rpartition("=")
    try:
        values = json.loads(f"[{numbers}]")
    except ValueError:
        name = ""
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBERS, got {text!r}")
    return name, values[0] if len(values) == 1 else values


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lstmfast")
    purpose = "Say whether an ONNX file runs, and compare it with ONNX Runtime if that is installed"
    command = parser.add_subparsers(required=True).add_parser(
        "check", help=purpose, description=purpose
    )
    command.add_argument("file", metavar="FILE.onnx")
    for option, example, meaning in (
        ("--shape", "NAME=1,576", "an input's shape; by default, small sizes are tried"),
        ("--value", "NAME=16000", "an input's value; by default it is random, or guessed"),
    ):
        command.add_argument(
            option, type=_named, action="append", default=[], metavar=example, help=meaning
        )
    given = parser.parse_args(arguments)
    try:
        require("onnx", "onnx", "check")
        from .onnx.check import check

        return 0 if check(given.file, dict(given.shape), dict(given.value)) else 1
    except (ValueError, OSError, ImportError) as error:
        print(f"{given.file} does not run: {error}")
        return 1


if __name__ == "__main__":
    raise SystemExit(main())
