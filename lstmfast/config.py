"""Which kernels and backends are in use."""

import os
from typing import Any

from . import _runtime
from ._weights import PACKED, Backend
from .threads import get_num_threads

__version__ = "0.2.0"

BACKENDS = ("auto", "packed", "blas")

if os.environ.get("LSTMFAST_ISA"):
    _runtime.use_isa(os.environ["LSTMFAST_ISA"])


def backend_name(choice: str, isa: str) -> str:
    """What "auto" stands for. Where we have no tuned kernel, BLAS is likely to."""
    if choice != "auto":
        return choice
    return "blas" if isa == "baseline" else "packed"


def load_backend(choice: str, isa: str) -> Backend:
    if backend_name(choice, isa) == "packed":
        return PACKED
    from ._blas import BLAS

    return BLAS


def _describe_blas() -> list[str]:
    try:
        from ._blas import BLAS
    except ImportError as error:
        return [f"unusable: {error}"]
    keys = ("internal_api", "version", "architecture")
    return [" ".join(str(library.info().get(key)) for key in keys) for library in BLAS.libraries]


def get_config() -> dict[str, Any]:
    """The facts that `show_config` prints.

    >>> get_config()["auto_backend"] in ("packed", "blas")
    True
    """
    isa = _runtime.current_isa()
    return {
        "version": __version__,
        "isa": isa,
        "available_isas": _runtime.available_isas(),
        "auto_backend": backend_name("auto", isa),
        "openmp": _runtime.HAS_OPENMP,
        "threads": get_num_threads(),
        "blas": _describe_blas(),
    }


def show_config() -> None:
    """Print the instruction set, default backend, threads and BLAS libraries in use."""
    config = get_config()
    threading = "OpenMP" if config["openmp"] else "serial build: the compiler had no OpenMP"
    print(f"lstmfast {config['version']}")
    print(f"instruction set: {config['isa']} (available: {', '.join(config['available_isas'])})")
    print(f"default backend: {config['auto_backend']}")
    print(f"threads:         {config['threads']} ({threading})")
    print(f"BLAS:            {', '.join(config['blas']) or 'not identified'}")
