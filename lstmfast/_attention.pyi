from .checks import Array

def forward(x: Array, lengths: Array | None, query: Array, shares: Array, y: Array) -> None: ...
def backward(
    x: Array,
    lengths: Array | None,
    query: Array,
    shares: Array,
    dy: Array,
    dx: Array,
    dquery: Array,
) -> None: ...
