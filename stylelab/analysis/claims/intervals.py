"""Confidence intervals for a mean over content-style pairs."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from stylelab.analysis.claims.significance import CONFIDENCE


def compute_margin(values: ArrayLike) -> float:
    """Return the half-width of a 95% confidence interval for the mean, or infinity for a single value.

    Pairs that share an image are not independent. So the per-content means and the per-style means each get a
    Student's t interval, and the two are added in quadrature. This counts the per-pair noise twice, so it is
    conservative. With one content or one style, the interval applies only to that image.

    Args:
        values: A vector of independent pairs, or a matrix of contents x styles.
    """
    matrix = np.atleast_2d(np.asarray(values, float))
    marginal_means = [means for means in (matrix.mean(1), matrix.mean(0)) if len(means) > 1]
    margins = [stats.t.ppf((1 + CONFIDENCE) / 2, len(means) - 1) * stats.sem(means) for means in marginal_means]
    return math.hypot(*margins) if margins else math.inf
