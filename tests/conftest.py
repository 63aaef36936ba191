import pytest

from lstmfast import _runtime

pytest.register_assert_rewrite("support")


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
