"""Fit the float32 tanh and sigmoid of include/activations.h and print their constants.

Each round solves a linearised least-squares problem, and Lawson's reweighting drives it to the
minimax relative error.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

DEGREE = 4
# Past this point tanh is within one float32 step of 1.
LIMIT = 8.7
ROUNDS = 500


def reweighted(emphasis: NDArray[np.float64], error: NDArray[np.float64]) -> NDArray[np.float64]:
    emphasis = emphasis * (error / error.mean() + 1e-12)
    return emphasis / float(emphasis.mean())


def show(name: str, coefficients: NDArray[np.float64]) -> None:
    print(name, ", ".join(f"{value:.9e}f" for value in coefficients))


def fit_tanh() -> None:
    """tanh(x) ≈ x·P(x²)/Q(x²), with P(0) = Q(0) = 1."""
    x = LIMIT * np.sin(np.linspace(1e-3, np.pi / 2, 4000))
    square, target = x * x, np.tanh(x) / x
    powers = (square[:, None] / LIMIT**2) ** np.arange(1, DEGREE + 1)
    system = np.hstack([powers, -target[:, None] * powers])
    emphasis, denominator = np.ones_like(x), np.ones_like(x)
    for _ in range(ROUNDS):
        weight = np.sqrt(emphasis) / (target * denominator)
        solution = np.linalg.lstsq(system * weight[:, None], (target - 1) * weight)[0]
        p, q = (
            np.r_[1, part / LIMIT ** (2 * np.arange(1, DEGREE + 1))]
            for part in np.split(solution, 2)
        )
        denominator = polyval(square, q)
        error = np.abs(polyval(square, p) / denominator / target - 1)
        emphasis = reweighted(emphasis, error)
    print(f"tanh: limit {LIMIT}, largest relative error {error.max():.2e}")
    show("P", p)
    show("Q", q)


def fit_exp() -> None:
    """The sigmoid's exp(−r) ≈ 1 − r + r²·P(r), for r within ½ ln 2 of 0."""
    r = np.log(2) / 2 * np.cos(np.linspace(0, np.pi, 4000))
    system = r[:, None] ** np.arange(2, DEGREE + 2)
    emphasis = np.ones_like(r)
    for _ in range(ROUNDS):
        weight = np.sqrt(emphasis) / np.exp(-r)
        p = np.linalg.lstsq(system * weight[:, None], (np.expm1(-r) + r) * weight)[0]
        error = np.abs((1 - r + system @ p) / np.exp(-r) - 1)
        emphasis = reweighted(emphasis, error)
    print(f"exp: largest relative error {error.max():.2e}")
    show("P", p)


if __name__ == "__main__":
    fit_tanh()
    fit_exp()
