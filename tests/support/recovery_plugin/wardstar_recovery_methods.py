"""A variant of `totals` that broadcasts all earlier releases in each round, so that a proxy can detect a change."""

import time
from dataclasses import replace

import numpy as np
import wardstar_test_methods as test_methods


def run_relay(federation, params):
    releases, variances, last_values, max_residual = [], [], None, 0.0
    for round_index in range(params.rounds):
        time.sleep(params.pause)
        argument = {
            "column": params.column,
            "shift": round_index,
            "width": params.width,
            "releases": releases,
            "last_values": last_values,
        }
        release = federation.sum(test_methods.total, argument, share=1 / params.rounds)
        last_values = release.values
        releases.append(float(last_values[0]))
        variances.append(release.variance)
        max_residual = max(max_residual, np.abs(last_values[1:]).max(initial=0))
    return {"totals": releases, "variances": variances, "max_residual": max_residual}


method = replace(test_methods.method, run=run_relay)
