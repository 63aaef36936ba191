"""lstmfast's CTC loss, generation and perplexity."""

from functools import partial

import numpy as np

import lstmfast as lf
from bench.cases.language import CtcCase, GenerationCase, PerplexityCase
from bench.cases.recurrent import make_weights
from bench.contestants import Variant


def ctc_variants(case: CtcCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    call = partial(lf.losses.ctc, **case.data())
    return {"auto": Variant(call, lambda out: {"loss": np.asarray(out[0]), "gradient": out[1]})}


def _model(case: GenerationCase) -> lf.Sequential:
    embedding, head = case.tables()
    return lf.Sequential(
        lf.Embedding(*embedding.shape, parameters={"weight": embedding}),
        lf.LSTM(case.hidden, case.hidden, case.layers, parameters=make_weights(case.recurrent)),
        lf.Dense(case.hidden, case.tokens, bias=False, parameters={"weight": head}),
    )


def perplexity_variants(case: PerplexityCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    call = partial(lf.perplexity, _model(case), case.text())
    return {"auto": Variant(call, lambda perplexity: {"loss": np.log(perplexity)})}


def generation_variants(case: GenerationCase, threads: int) -> dict[str, Variant]:
    lf.set_num_threads(threads)
    model = _model(case)
    options = {name: getattr(case, name) for name in ("temperature", "top_k", "top_p")}
    call = partial(lf.generate, model, [0], case.count, **options, seed=np.random.default_rng(0))
    return {"auto": Variant(call, lambda tokens: {"tokens": tokens})}
