import os

import pytest

from support.fault_cluster import FaultCluster
from support.fault_injection import FaultInjectionRun

INJECTION_COUNT = int(os.environ.get("WARDSTAR_FAULTS", 20))
SEED = int(os.environ.get("WARDSTAR_FAULT_SEED", 1))


@pytest.mark.timeout(120 + 10 * INJECTION_COUNT)
def test_injected_faults_violate_no_invariant(tmp_path):
    with FaultCluster(tmp_path) as cluster:
        run = FaultInjectionRun(cluster, SEED)
        violations = run.run(INJECTION_COUNT)
    print(
        f"\nSeed {SEED}: {run.fault_counts.total()} faults, {run.mid_analysis_count} of them with rounds under way; "
        f"{len(run.outcomes)} analyses, {sum(outcome.rounds for outcome in run.outcomes)} rounds, "
        f"{cluster.checker.resent_answer_count} answers sent again, {len(violations)} violations. "
        f"{dict(run.fault_counts)}"
    )
    assert not violations
    assert run.mid_analysis_count > INJECTION_COUNT / 2 and cluster.checker.resent_answer_count
    assert {outcome.privacy.noise_by for outcome in run.outcomes if outcome.privacy != "exact"} == {"hub", "sites"}
