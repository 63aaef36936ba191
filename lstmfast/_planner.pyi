from ._program import Program

def force(
    widest: int = 0,
    overlaps: bool | None = None,
    fuses: bool | None = None,
    takes_turns: bool | None = None,
) -> None: ...
def force_caches(l1: int = 0, l2: int = 0) -> None: ...
def describe(
    program: Program,
    sequences: int,
    steps: int,
    threads: int,
    directions: int = 1,
    training: bool = False,
) -> dict[str, float]: ...
