"""What the first bias of the forget gate does, on the adding problem at 100 steps.

An untrained cell keeps about σ(bias) of its state, and of its gradient, at each step.
"""

from functools import partial

from adding_problem import compare
from experiment import read_options
from matplotlib import pyplot

import lstmfast as lf

CELLS = {f"forget_bias={b}": (partial(lf.LSTM, forget_bias=b), 0.02) for b in (0, 1, 3, 5, 10)}

if __name__ == "__main__":
    options = read_options(__doc__, updates=2000, seeds=5)
    compare(CELLS, 100, options.updates, options.seeds)
    pyplot.savefig(options.output / "forget_bias.png", dpi=80)
