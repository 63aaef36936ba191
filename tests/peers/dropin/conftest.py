import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture
def passes(monkeypatch):
    """An entry for each forward pass on our kernels: whether it kept its steps."""
    from lstmfast.torch import function

    seen, forward = [], function._forward
    monkeypatch.setattr(function, "_forward", lambda *a: seen.append(a[-1]) or forward(*a))
    return seen
