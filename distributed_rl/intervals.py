"""The confidence interval of a mean."""

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


def interval(samples: np.ndarray) -> np.ndarray:
    """The mean over the first axis, and the ends of Student's interval: NaN for one sample."""
    count, mean = len(samples), samples.mean(axis=0)
    half = np.nan
    if count > 1:
        quantile = stdtrit(count - 1, (1 + CONFIDENCE) / 2)
        half = quantile * samples.std(axis=0, ddof=1) / np.sqrt(count)
    return np.array([mean, mean - half, mean + half])
