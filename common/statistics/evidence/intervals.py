"""95% intervals from `squares`: the summed squares of each patient's influence on a score.

`benchmarks/interval_coverage.py` measures how often they hold the truth.
"""

import numpy as np
from scipy.special import stdtrit

from fedprompt.common.statistics.fixed_point import Real

_Z = 1.96
_NO_VARIANCE = 1e-11
# The weight, in patients, of the assumption that a score varies as much as a proportion would.
_PRIOR_PATIENTS = 0.1


def wilson_interval(value: Real, cases: Real, quantile: Real | float = _Z) -> Real:
    """(2, ...): the limits for a proportion of so many independent cases."""
    reach = quantile**2 / cases
    half = np.sqrt(reach * value * (1 - value) + reach**2 / 4)
    return np.asarray(((value + reach / 2 + np.array([-half, half])) / (1 + reach)).clip(0, 1))


def ratio_interval(value: Real, squares: Real, patients: Real) -> Real:
    """(2, ...): Wilson's interval, for as many independent cases as give the same variance."""
    patients = np.maximum(patients, 1)
    freedom = np.maximum(patients - 1, 1)
    variance = squares * patients / freedom
    # At 0 or 1 the cases show no variance, and each patient counts once.
    varies = (variance > _NO_VARIANCE) & (value * (1 - value) > 1e-9)
    cases = np.where(varies, value * (1 - value) / np.maximum(variance, _NO_VARIANCE), patients)
    return wilson_interval(value, cases, np.where(varies, stdtrit(freedom, 0.975), _Z))


def rank_interval(value: Real, squares: Real, patients: Real) -> Real:
    """(2, ...): the same for AUROC or average precision, with `patients` of the smaller side."""
    return wilson_interval(value, _effective_cases(value, squares, patients))


def mean_interval(
    values: Real, squares: Real, patients: Real, squares_of_mean: float, least_inflation: float = 1
) -> tuple[float, float]:
    """For the mean of (classes,) scores: the score interval of Martín Andrés and others (2011).

    It extends Wilson's to a sum of independent proportions. Here it is widened by as much as the
    classes' correlation inflates the mean's variance, which is `least_inflation` or more.
    """
    cases, count = _effective_cases(values, squares, patients), len(values)
    measured = squares_of_mean * count**2 / max(squares.sum(), _NO_VARIANCE)
    bound = _Z**2 * min(max(measured, least_inflation), count)

    def lower_limit(seen: Real) -> float:
        def likeliest(multiplier: float) -> Real:
            """The scores of the highest likelihood among those with some lower mean."""
            pull = 1 + multiplier / cases
            root = np.sqrt(np.maximum(pull**2 - 4 * (pull - 1) * seen, 0))
            return np.asarray(2 * seen / (pull + root))

        def excess(multiplier: float) -> float:
            return float(multiplier * (seen - likeliest(multiplier)).sum() - bound)

        from scipy.optimize import brentq  # It is slow to import, and rarely needed.

        return float(likeliest(brentq(excess, 0, 1e12)).mean()) if excess(1e12) > 0 else 0.0

    return lower_limit(values), 1 - lower_limit(1 - values)


def _effective_cases(value: Real, squares: Real, patients: Real) -> Real:
    """How many independent cases would give a proportion the same variance.

    A few patients who all rank well show next to no variance, though the next one may rank badly.
    So the result is drawn towards their number, which it equals at a score of 1.
    """
    patients = np.maximum(patients, 1)
    variance, prior = squares * patients / np.maximum(patients - 1, 1), _PRIOR_PATIENTS / patients
    return np.where(patients > 1, (value * (1 - value) + prior) / (variance + prior / patients), 1)
