"""Injects a seeded sequence of faults while several analyses are running."""

import random
import time
from collections import Counter
from itertools import cycle

from support.fault_proxy import NETWORK_FAULTS, FaultTrigger
from support.recovery_workload import AGES, build_mixed_workload

FAULTS = ("hub killed", "node killed", "hub's disk full", "node's disk full", *NETWORK_FAULTS)
CONCURRENT_ANALYSIS_COUNT = 3


class FaultInjectionRun:
    """The seed determines each fault and its target. The timing within a round also depends on the machine."""

    def __init__(self, cluster, seed):
        self.fault_counts = Counter()
        self.mid_analysis_count = 0
        self.outcomes = []
        self._cluster = cluster
        self._random = random.Random(seed)
        self._tasks = cycle(build_mixed_workload())
        self._running_tasks = {}

    def run(self, injection_count):
        """Inject `injection_count` faults, wait for the running analyses, and return the invariant violations."""
        faults = [FAULTS[index % len(FAULTS)] for index in range(injection_count)]
        self._random.shuffle(faults)
        for fault in faults:
            self._inject_fault(fault)
        while self._running_tasks:
            self._cluster.wait_for_outcome(next(iter(self._running_tasks)))
            self._collect_outcomes()
        self._cluster.checker.check_final_state(self.outcomes)
        return self._cluster.checker.violations

    def _inject_fault(self, fault):
        cluster, site, fraction = self._cluster, self._random.choice(list(AGES)), self._random.random()
        if fault in NETWORK_FAULTS:
            self._wait_for_trigger(FaultTrigger(site, fault, fraction, on_answer=self._random.random() < 0.8))
        else:
            self._wait_for_trigger(FaultTrigger(site))
            # The hub is now receiving an answer. A random delay lets it progress as far as the release or the next
            # round.
            time.sleep(0.15 * fraction**2)
        self.fault_counts[fault] += 1
        self.mid_analysis_count += any(
            cluster.get_latest_round(id) and cluster.client.status(id).is_open for id in self._running_tasks
        )
        party = "hub" if fault.startswith("hub") else site
        if fault.endswith("killed"):
            cluster.restart(party)
        elif fault.endswith("full"):
            with cluster.simulate_full_disk(party):
                time.sleep(0.5 + fraction)

    def _wait_for_trigger(self, trigger):
        def has_fired():
            if trigger.fired.wait(0.2):
                return True
            self._start_more_analyses()
            return False

        self._start_more_analyses()
        self._cluster.proxy.arm_trigger(trigger)
        self._cluster.wait_until(has_fired, f"{trigger.site}'s next request")

    def _start_more_analyses(self):
        self._collect_outcomes()
        while len(self._running_tasks) < CONCURRENT_ANALYSIS_COUNT:
            task = next(self._tasks)
            self._running_tasks[self._cluster.start_analysis(task.analysis)] = task

    def _collect_outcomes(self):
        client, check_invariant = self._cluster.client, self._cluster.checker.check_invariant
        for id in [id for id in self._running_tasks if not client.status(id).is_open]:
            task, outcome = self._running_tasks.pop(id), client.result(id)
            self.outcomes.append(outcome)
            check_invariant(outcome.status == "completed", "no lost analysis", outcome)
            check_invariant(
                outcome.status != "completed" or task.is_correct(outcome.result), "no wrong result", outcome
            )
