"""The statistics of an empirical privacy audit."""

import math

import numpy as np
from scipy import stats

from wardstar.privacy.accounting import PureDpCost

ROUNDS = 3000
DELTA = 0.1
"""A cost implies a guarantee at every δ, and a large δ needs the fewest rounds to test."""
FALSE_ALARM_RATE = 1e-4


def estimate_epsilon_lower_bound(without_patient, with_patient, delta):
    """Choose thresholds on the first tenth of the rounds, and evaluate them on the rest."""
    pilot_count = ROUNDS // 10
    thresholds = np.quantile(without_patient[:pilot_count], [0.7, 0.9, 0.95, 0.975], method="lower")
    best, trial_count = 0.0, ROUNDS - pilot_count
    for threshold in thresholds:
        false_positives, true_positives = (
            int((np.array(samples[pilot_count:]) > threshold).sum()) for samples in (without_patient, with_patient)
        )
        fpr_upper_bound = stats.beta.ppf(1 - FALSE_ALARM_RATE, false_positives + 1, trial_count - false_positives)
        tpr_lower_bound = stats.beta.ppf(FALSE_ALARM_RATE, max(true_positives, 1e-9), trial_count - true_positives + 1)
        best = max(best, math.log(max(tpr_lower_bound - delta, 1e-9) / fpr_upper_bound))
    return best


def compute_claimed_guarantee(cost):
    if isinstance(cost, PureDpCost):
        return cost.epsilon, 0.0
    return min(
        cost.compute_rdp(a) + math.log1p(-1 / a) - (math.log(DELTA) + math.log(a)) / (a - 1) for a in range(2, 64)
    ), DELTA
