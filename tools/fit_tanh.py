"""Fit the float32 tanh of include/activations.h and print its constants.

tanh(x) ≈ x·P(x²)/Q(x²) with P and Q of degree 4 and P(0) = Q(0) = 1. Each round solves a
linearised least-squares problem, and Lawson's reweighting drives it to the minimax relative error.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval

DEGREE = 4
# Past this point tanh is within one float32 step of 1.
LIMIT = 8.7


def main() -> None:
    x = LIMIT * np.sin(np.linspace(1e-3, np.pi / 2, 4000))
    square, target = x * x, np.tanh(x) / x
    powers = (square[:, None] / LIMIT**2) ** np.arange(1, DEGREE + 1)
    system = np.hstack([powers, -target[:, None] * powers])
    emphasis, denominator = np.ones_like(x), np.ones_like(x)
    for _ in range(500):
        weight = np.sqrt(emphasis) / (target * denominator)
        solution = np.linalg.lstsq(system * weight[:, None], (target - 1) * weight)[0]
        p, q = (
            np.r_[1, part / LIMIT ** (2 * np.arange(1, DEGREE + 1))]
            for part in np.split(solution, 2)
        )
        denominator = polyval(square, q)
        error = np.abs(polyval(square, p) / denominator / target - 1)
        emphasis *= error / error.mean() + 1e-12
        emphasis /= emphasis.mean()
    print(f"limit {LIMIT}, largest relative error {error.max():.2e}")
    for name, coefficients in (("P", p), ("Q", q)):
        print(name, ", ".join(f"{value:.9e}f" for value in coefficients))


if __name__ == "__main__":
    main()
