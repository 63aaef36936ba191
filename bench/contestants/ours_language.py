"""lstmfast's CTC loss and generation."""

from functools import partial

import numpy as np

import lstmfast as lf
from bench.cases import make_weights
from bench.contestants import Variant
from bench.language_cases import CtcCase, GenerationCase


def ctc_variants(case: CtcCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    call = partial(lf.losses.ctc, **case.data())
    return {"auto": Variant(call, lambda out: {"loss": np.asarray(out[0]), "gradient": out[1]})}


def generation_variants(case: GenerationCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    embedding, head = case.tables()
    model = lf.Sequential(
        lf.Embedding(*embedding.shape, parameters={"weight": embedding}),
        lf.LSTM(case.hidden, case.hidden, case.layers, parameters=make_weights(case.recurrent)),
        lf.Dense(case.hidden, case.tokens, bias=False, parameters={"weight": head}),
    )
    options = {name: getattr(case, name) for name in ("temperature", "top_k", "top_p")}
    call = partial(lf.generate, model, [0], case.count, **options, seed=np.random.default_rng(0))
    return {"auto": Variant(call, lambda tokens: {"tokens": tokens})}
