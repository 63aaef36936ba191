"""Counting the trips of a module's own `for` loops, and marking them in a trace."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import re
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

# A node of a marked loop has this in its name: the number of the run of that loop, and of the trip.
MARK = re.compile(r"/run_(\d+)_trip_(\d+)[/_]")
# The loops of these are not the module's own.
LIBRARIES = (torch.__path__[0] + os.sep, os.path.dirname(__file__) + os.sep)


class Site(NamedTuple):
    """A `for` in a function: the offsets to which a trip jumps back, and the one past its body."""

    code: CodeType
    heads: range
    end: int


class Run(NamedTuple):
    site: Site
    trips: int


@functools.lru_cache(maxsize=256)
def _sites(code: CodeType) -> list[Site]:
    sites, start = [], 0
    for own in () if code.co_filename.startswith(LIBRARIES) else dis.get_instructions(code):
        if own.opname == "FOR_ITER":
            sites.append(Site(code, range(start, own.offset + 1), own.argval))
        if own.opname != "EXTENDED_ARG":
            start = own.offset + 2
    return sites


@contextlib.contextmanager
def counting(runs: list[Run], marked: Collection[Site] | None = None) -> Iterator[None]:
    """Adds each run of a loop in this thread to `runs`.

    `marked` is for a trace. Only those loops then count, and their nodes get a `MARK` from the
    second trip on. Python reports only the jumps back, so the start of the first is not known.
    """

    def on_call(frame: FrameType, *_: Any) -> Any:
        sites = [site for site in _sites(frame.f_code) if marked is None or site in marked]
        under_way: dict[Site, int] = {}

        def end_trip() -> None:
            if marked:
                torch._C._get_tracing_state().pop_scope()

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            for site in [*under_way][::-1]:
                if event == "return" or not site.heads.start <= frame.f_lasti < site.end:
                    end_trip()
                    del under_way[site]
            for site in sites if event == "line" else ():
                if frame.f_lasti in site.heads:
                    if site in under_way:
                        end_trip()
                    else:
                        under_way[site] = len(runs)
                        runs.append(Run(site, 0))
                    number = under_way[site]
                    runs[number] = Run(site, trip := runs[number].trips + 1)
                    if marked:
                        torch._C._get_tracing_state().push_scope(f"Loop::run_{number}_trip_{trip}")
            return on_line

        return on_line if sites else None

    # A debugger or a measure of coverage may have set one.
    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
