import os

import pytest

from lstmfast import _runtime
from lstmfast.cells import levels

pytest.register_assert_rewrite("support")
# MPI ranks meet in shared memory, and the libraries under MPI stay off the network.
os.environ.update(UCX_TLS="self,sm", FI_PROVIDER="tcp", FI_TCP_IFACE="lo")


@pytest.fixture(params=["packed", "blas"])
def backend(request):
    return request.param


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=_runtime.available_isas())
def each_isa(request):
    from support import engine

    with engine(request.param):
        yield


@pytest.fixture
def integers_at_any_size(monkeypatch):
    """Small matrices are faster in floats, but they show the kernels' edges."""
    monkeypatch.setattr(levels, "MIN_OUTPUTS", dict.fromkeys(levels.PRECISIONS, 0))
    monkeypatch.setattr(levels, "MIN_WEIGHTS", dict.fromkeys(levels.PRECISIONS, 0))


@pytest.fixture
def checkpoints_at_any_size(monkeypatch):
    """With `checkpoint=True`, a small call would recompute nothing."""
    monkeypatch.setattr("lstmfast.graph.windows.MIN_CHECKPOINTED_ELEMENTS", 0)


def pytest_collection_modifyitems(config, items):
    if "huge" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("huge")]
