"""Prints what pyproject.toml asks for in each named group: "build", "required" or an extra."""

import sys
import tomllib
from pathlib import Path

file = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
groups = file["project"]["optional-dependencies"]
groups |= {"build": file["build-system"]["requires"], "required": file["project"]["dependencies"]}
print(*(line for name in sys.argv[1:] for line in groups[name]), sep="\n")
