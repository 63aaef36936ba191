from .checks import Array

def look_up(table: Array, tokens: Array, lengths: Array | None, out: Array) -> None: ...
def add_to_table(table: Array, tokens: Array, lengths: Array | None, rows: Array) -> None: ...
def drop(
    x: Array,
    lengths: Array | None,
    out: Array,
    rate: float,
    key: int,
    variational: bool,
    first_step: int,
) -> None: ...
def pool(
    x: Array, lengths: Array | None, out: Array, maximum: bool, winners: Array | None = None
) -> None: ...
def repeat(rows: Array, lengths: Array | None, out: Array) -> None: ...
