from ._program import Program

def describe(
    program: Program,
    directions: int,
    sequences: int,
    steps: int,
    threads: int,
    training: bool = False,
) -> dict[str, float]: ...
