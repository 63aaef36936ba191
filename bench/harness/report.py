"""Text and JSON that the benchmark commands share."""

import json
import os
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.contestants import OURS
from bench.harness.arena import Arena, Timing, usable_cores


def describe_machine(arena: Arena) -> dict[str, Any]:
    """Print and return what the times depend on."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    machine = {"cpu": f"{models[0] if models else platform.machine()}, {usable_cores()} cores"}
    machine |= {name: worker.request("ask", "version") for name, worker in arena.workers.items()}
    machine["blas"] = arena.workers[OURS].request("ask", "blas")
    if "OPENBLAS_CORETYPE" in os.environ:
        machine["blas"] += ", forced by OPENBLAS_CORETYPE"
    print("; ".join(f"{name} {value}" for name, value in machine.items()))
    return machine


def microseconds(timing: Timing | None) -> str:
    if timing is None:
        return "-"
    value = 1e6 * timing.median
    return f"{value:,.{2 if value < 100 else 0}f} ±{timing.spread:.0%}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"


def print_row(title: str, *cells: object, width: int = 14, title_width: int = 52) -> None:
    print(f"{title:<{title_width}}" + "".join(f"{cell!s:>{width}}" for cell in cells), flush=True)


def print_markdown(rows: list[dict[str, str]]) -> None:
    if rows:
        print()
        for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
            print(f"| {' | '.join(cells)} |")


def write_json(path: Path | None, **content: Any) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        summary = (
            {"median": value.median, "spread": value.spread} if isinstance(value, Timing) else {}
        )
        return summary | asdict(value)

    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, default=plain, indent=1) + "\n")
