"""One build of lstmfast meets SciPy builds whose BLAS takes integers of different widths."""

import ctypes

import numpy as np
import pytest
from processes import run


def relabel_blas(integer):
    """Make SciPy's routines claim another integer type, before lstmfast first looks at them."""
    from scipy.linalg import cython_blas

    def api(name, result, *arguments):
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))

    get_name = api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
    set_name = api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    kept = []
    for capsule in cython_blas.__pyx_capi__.values():
        kept.append(get_name(capsule).replace(b"int *", f"{integer} *".encode()))
        set_name(capsule, kept[-1])
    return kept


def use_a_wide_blas(integer):
    _names = relabel_blas(integer)  # The capsules point into these.
    import lstmfast as lf

    x = np.ones((2, 3, 4), np.float32)
    for _ in range(2):
        with pytest.raises(ImportError, match=f'32-bit integers.*{integer}.*backend="packed"'):
            lf.LSTM(4, 5, backend="blas")(x)
    assert np.isfinite(lf.LSTM(4, 5, backend="packed")(x)[0]).all()
    lf.show_config()


@pytest.mark.parametrize("integer", ["int64_t", "__pyx_t_5scipy_6linalg_11cython_blas_blas_int"])
def test_a_blas_with_wide_integers_is_refused_and_the_rest_still_works(integer):
    assert "BLAS:            unusable" in run("test_scipy_builds.use_a_wide_blas", integer)
