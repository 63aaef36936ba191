import pytest

import lstmfast as lf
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
    before = _runtime.current_isa()
    _runtime.use_isa(request.param)
    yield
    _runtime.use_isa(before)


@pytest.fixture
def on_teams():
    """Calls a function on one thread and then on three, and gives both results."""

    def results(function):
        for threads in (1, 3):
            lf.set_num_threads(threads)
            yield function()

    before = lf.get_num_threads()
    _runtime.force_split("rows")
    yield results
    _runtime.force_split(None)
    lf.set_num_threads(before)
