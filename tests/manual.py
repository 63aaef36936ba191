"""Reads the manual's pages, and runs their code as a reader would."""

import argparse
import doctest
import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt

import lstmfast as lf

ROOT = Path(__file__).parent.parent
PEERS = re.compile(r"torch|onnx|keras|jax|openvino")


@dataclass
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @cached_property
    def tokens(self):
        return MarkdownIt("js-default").parse(self.path.read_text(encoding="utf-8"))

    def blocks(self, language):
        return [token for token in self.tokens if token.type == "fence" and token.info == language]

    def spans(self, kind):
        return [span for token in self.tokens for span in token.children or () if span.type == kind]

    @cached_property
    def script(self):
        """The Python blocks as one program, whose line numbers are the page's."""
        text = ""
        for block in self.blocks("python"):
            text += "\n" * (block.map[0] + 1 - text.count("\n")) + block.content
        return text

    @property
    def needs_peers(self):
        return bool(PEERS.search(self.script))

    @property
    def links(self):
        links = [span.attrs["href"] for span in self.spans("link_open")]
        return links + [span.attrs["src"] for span in self.spans("image")]

    @cached_property
    def anchors(self):
        """What GitHub makes of the headings."""
        titles = [
            "".join(span.content for span in title.children)
            for opening, title in zip(self.tokens, self.tokens[1:], strict=False)
            if opening.type == "heading_open"
        ]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    @property
    def commands(self):
        """The words of each line of a shell block, and of each command quoted in the text."""
        lines = [
            line
            for block in self.blocks("sh")
            for line in block.content.replace("\\\n", " ").splitlines()
        ]
        lines += [
            span.content
            for span in self.spans("code_inline")
            if re.match(r"(python|make|pip) ", span.content)
        ]
        return [words for line in lines if (words := shlex.split(line, comments=True))]


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


def run(command, folder):
    """What a command prints, when it runs in `folder` on the lstmfast under test."""
    result = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(lf.__file__).parent.parent)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def check_script(page, folder):
    """Run the page in a fresh process. `# prints TEXT` must be a line of its output, in order."""
    for module in re.findall(r"^(?:import|from) (\w+)", page.script, re.MULTILINE):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{page} needs {module}")
    script = folder / f"{page.path.stem}_page.py"
    script.write_text(page.script, encoding="utf-8")
    lines = iter(run([sys.executable, script], folder).splitlines())
    matches = doctest.OutputChecker().check_output
    for shown in re.findall(r"# prints (.*)", page.script):
        assert any(matches(shown, line, doctest.ELLIPSIS) for line in lines), f"no line is {shown}"


def python_commands(prefix):
    """The program and the arguments of each `python` command whose program starts with `prefix`."""
    for page in PAGES:
        for words in page.commands:
            if "python" in words:
                rest = [word for word in words[words.index("python") + 1 :] if word != "-m"]
                if rest and rest[0].startswith(prefix):
                    yield pytest.param(rest[0], rest[1:], id=f"{page}: {shlex.join(rest)}")


class ParserBuilt(Exception):
    """Stops a program before it does any work."""


def check_arguments(program, arguments):
    """The program's own parser accepts the arguments, or knows the options among placeholders."""

    def stop(parser):
        # A program with commands has taken the command's name off by now.
        raise ParserBuilt(parser, sys.argv[1:])

    with (
        mock.patch.multiple(argparse.ArgumentParser, parse_args=stop, print_help=stop),
        mock.patch.object(sys, "path", [str(ROOT), str(ROOT / "examples"), *sys.path]),
        mock.patch.object(sys, "argv", [program, *arguments]),
        pytest.raises(ParserBuilt) as stopped,
    ):
        if program.endswith(".py"):
            runpy.run_path(str(ROOT / program), run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__")
    parser, arguments = stopped.value.args
    if any(argument.isupper() for argument in arguments) or "--help" in arguments:
        known = re.findall(r"--[\w-]+", parser.format_help())
        assert {argument for argument in arguments if argument.startswith("--")} <= {*known}
    else:
        parser.parse_args(arguments)
