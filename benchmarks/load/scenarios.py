"""Load scenarios: many concurrent analyses, many finished analyses, and network latency."""

import math
import random
import statistics
import threading
import time
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

import numpy as np
from cluster import AGES
from harness import reporting
from sqlalchemy import Integer, Text, case, cast, literal_column, select, text, true

from support.federation import build_totals_analysis
from wardstar.errors import HubError
from wardstar_cli.hub.local import open_database
from wardstar_hub.store import schema

MAX_MEMORY_GROWTH = 1.1
"""The maximum ratio of the hub's memory in the last quarter of a run to that in the second quarter."""
PRIVACY = {"epsilon": 100, "delta": 1e-6}


class LatencyRecorder:
    """Records the latency and errors of GET requests, by name."""

    def __init__(self):
        self.milliseconds, self.errors = defaultdict(list), []

    def time_request(self, http, name, path):
        """GET `path`, and record its latency under `name`."""
        start_time = time.perf_counter()
        try:
            http.get(path)
        except HubError as error:
            self.errors.append(f"{name}: {error}")
        self.milliseconds[name].append((time.perf_counter() - start_time) * 1000)

    def print_report(self, condition):
        """Print the latencies as a table, and the worst 99th percentile as a row that mentions `condition`."""
        print("| Read | Requests | Median, ms | 99th percentile, ms |\n|---|---:|---:|---:|")
        p99 = {name: np.percentile(times, 99) for name, times in self.milliseconds.items()}
        for name, times in self.milliseconds.items():
            print(f"| {name} | {len(times):,} | {statistics.median(times):.1f} | {p99[name]:.1f} |")
        assert not self.errors, self.errors[:5]
        reporting.report_limit(
            f"The slowest kind of read {condition}, at the 99th percentile", max(p99.values()) / 1000, 0.1
        )


def is_correct(outcome):
    """Return whether `outcome` completed with every total within 7 standard deviations of the expected value."""
    if outcome.status != "completed":
        return False
    rounds = enumerate(zip(outcome.result["totals"], outcome.result["variances"], strict=True))
    return all(
        abs(total - len(outcome.sites) * (sum(AGES) + shift * len(AGES))) <= 7 * math.sqrt(variance) + 1e-3
        for shift, (total, variance) in rounds
    )


def run_crowd(cluster, options):
    """Keep many analyses running on many nodes, while a researcher polls the API."""
    cluster.add_nodes(options.nodes, niceness=options.nice)
    rng, recorder, stop_event = random.Random(1), LatencyRecorder(), threading.Event()
    running_ids, outcomes, memory_samples = [], [], []

    def submit_analysis():
        sites = rng.sample(cluster.sites, options.sites)
        analysis = build_totals_analysis(privacy=PRIVACY, rounds=options.rounds)
        return cluster.client.submit(analysis | {"sites": sites}).id

    def poll_api():
        with cluster.connect() as http:
            while not stop_event.is_set():
                analysis_path = f"/v1/analyses/{(running_ids or [outcomes[-1].id])[0]}"
                paths = {
                    "status": analysis_path,
                    "result": f"{analysis_path}/result",
                    "list": "/v1/analyses",
                    "sites": "/v1/sites",
                }
                for name, path in paths.items():
                    recorder.time_request(http, name, path)
                    time.sleep(0.1)

    def sample_memory():
        for _ in range(200):
            memory_samples.append(cluster.get_hub_mib())
            time.sleep(options.seconds / 200)

    start_time, initial_cpu = time.monotonic(), {role: cluster.get_cpu_seconds(role) for role in ("hub", "nodes")}
    (memory_thread := threading.Thread(target=sample_memory, daemon=True)).start()
    running_ids += [submit_analysis() for _ in range(options.analyses)]
    (polling_thread := threading.Thread(target=poll_api, daemon=True)).start()
    while running_ids:
        time.sleep(1)
        finished_ids = [analysis_id for analysis_id in running_ids if not cluster.client.status(analysis_id).is_open]
        for analysis_id in finished_ids:
            outcomes.append(cluster.client.result(analysis_id))
            running_ids += [submit_analysis()] if time.monotonic() - start_time < options.seconds else []
            running_ids.remove(analysis_id)
    stop_event.set()
    polling_thread.join()
    memory_thread.join()

    elapsed = time.monotonic() - start_time
    cpu = {role: cluster.get_cpu_seconds(role) - initial_cpu[role] for role in initial_cpu}
    answer_count = sum(outcome.rounds * len(outcome.sites) for outcome in outcomes)
    failures = [f"{outcome.id}: {outcome.error or 'a wrong result'}" for outcome in outcomes if not is_correct(outcome)]
    quarter_medians = [statistics.median(quarter) for quarter in np.array_split(memory_samples, 4)]
    print(
        f"{answer_count:,} answers. Processor time: the hub {cpu['hub']:.0f} s, the nodes {cpu['nodes']:.0f} s",
        *failures[:5],
    )
    workload = f"{options.nodes} nodes and {options.analyses} analyses at once, for {elapsed:.0f} s"
    reporting.print_row(
        workload, f"**{len(failures)}** of {len(outcomes):,} analyses failed or wrong", "none", not failures
    )
    recorder.print_report("then")
    workload = "The hub's memory in the last quarter of that"
    reporting.report_ratio(
        workload, quarter_medians[3], "the second", quarter_medians[1], MAX_MEMORY_GROWTH, reporting.format_mib
    )


def run_history(cluster, options):
    """Time reads with many finished analyses, which are copies of a real one inserted into the database."""
    cluster.add_nodes(3)
    outcome = cluster.client.run(analysis := build_totals_analysis(privacy=PRIVACY))
    numbers = select(literal_column("1", Integer).label("n")).cte(recursive=True, nesting=True)
    numbers = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n < options.finished))
    copy_id, requester = cast(numbers.c.n, Text), case((numbers.c.n % 4 == 0, "researcher"), else_="other")
    overrides_by_table = {
        schema.analyses: {"id": copy_id, "created": schema.analyses.c.created - numbers.c.n, "requester": requester},
        schema.site_statuses: {"subject": copy_id},
    }
    with (database := open_database(cluster.directory / "hub")).write() as connection:
        for table, overrides in overrides_by_table.items():
            columns = (overrides.get(column.name, column) for column in table.c)
            copies = select(*columns).join_from(table, numbers, true())
            connection.execute(table.insert().from_select(table.c, copies))
    if database.is_shared:
        with database.read() as connection:
            connection.execute(text("ANALYZE"))  # Update the planner's statistics, as autovacuum would.

    recorder = LatencyRecorder()
    with cluster.connect() as researcher_http, cluster.connect(cluster.issue_key("auditor", "auditor")) as auditor_http:
        for _ in range(options.requests):
            recorder.time_request(researcher_http, "own newest", "/v1/analyses")
            recorder.time_request(auditor_http, "everyone's newest", "/v1/analyses")
            recorder.time_request(auditor_http, "from the 10,000th", "/v1/analyses?offset=10000")
            recorder.time_request(researcher_http, "status", f"/v1/analyses/{outcome.id}")
            recorder.time_request(researcher_http, "metrics", "/metrics")
    start_time = time.perf_counter()
    is_new_outcome_correct = is_correct(cluster.client.run(analysis))
    print(f"{options.finished:,} finished analyses. A new one took {time.perf_counter() - start_time:.2f} s\n")
    assert is_new_outcome_correct
    recorder.print_report(f"with {options.finished:,} finished analyses")


def run_latency(cluster, options):
    """Time small rounds through a delay proxy, as the intervals between releases in the audit log."""
    cluster.add_nodes(3, cluster.start_delay_proxy(options.delay_ms / 1000))
    outcome = cluster.client.run(build_totals_analysis(privacy=PRIVACY, rounds=options.rounds))
    with cluster.connect(cluster.issue_key("auditor", "auditor")) as http:
        audit_log = http.get("/v1/audit").json()
    release_times = [
        datetime.fromisoformat(entry["time"]).timestamp() for entry in audit_log if entry["action"] == "released"
    ]
    round_ms = [(end - start) * 1000 for start, end in pairwise(release_times)]
    median_ms, round_trip_ms = statistics.median(round_ms), 2 * options.delay_ms
    print(f"The slowest of {len(round_ms)} took {max(round_ms):.0f} ms")
    assert is_correct(outcome)
    workload = f"A small round with {options.delay_ms:g} ms each way"
    reporting.report_ratio(workload, median_ms / 1000, "a round trip", round_trip_ms / 1000, 2)


SCENARIOS = {"crowd": run_crowd, "history": run_history, "latency": run_latency}
