from .checks import Array

def loss(
    logits: Array, lengths: Array, labels: Array, counts: Array, weights: Array, blank: int
) -> tuple[Array, Array]: ...
def beam_search(
    scores: Array, lengths: Array, blank: int, width: int, top: int, with_frames: bool = False
) -> tuple[Array, ...]: ...
