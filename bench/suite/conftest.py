import pytest

import lstmfast as lf


@pytest.fixture(params=[1, 2], ids="{}thread".format)
def threads(request):
    before = lf.get_num_threads()
    lf.set_num_threads(request.param)
    yield request.param
    lf.set_num_threads(before)
