"""Load tests of the hub. Linux only; requires the `test` extra."""

import argparse
import os
import resource
import signal
import sys

from harness.system import REPOSITORY_ROOT, create_work_directory

TESTS_DIRECTORY = REPOSITORY_ROOT / "tests"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="scenario", required=True)
    crowd = subparsers.add_parser("crowd", help="Many nodes and concurrent analyses.")
    crowd.add_argument("--nodes", type=int, default=100)
    crowd.add_argument("--analyses", type=int, default=20)
    crowd.add_argument("--sites", type=int, default=10, help="Randomly chosen sites per analysis.")
    crowd.add_argument("--rounds", type=int, default=10, help="Rounds per analysis.")
    crowd.add_argument("--seconds", type=float, default=600, help="How long to keep submitting analyses.")
    crowd.add_argument("--nice", type=int, default=19, help="Niceness of the nodes, which share the hub's CPUs here.")
    history = subparsers.add_parser("history", help="Read latency with many finished analyses.")
    history.add_argument("--finished", type=int, default=100_000)
    history.add_argument("--requests", type=int, default=300)
    latency = subparsers.add_parser("latency", help="Small rounds over high-latency connections.")
    latency.add_argument("--delay-ms", type=float, default=50, help="Delay in each direction.")
    latency.add_argument("--rounds", type=int, default=100)
    for subparser in crowd, history, latency:
        subparser.add_argument(
            "--replicas", action="store_true", help="Run two replicas with PostgreSQL, MinIO and nginx."
        )
    options = parser.parse_args()

    # The server helpers come from tests/support, and the `totals` method from tests/plugin.
    sys.path += [str(TESTS_DIRECTORY), str(TESTS_DIRECTORY / "plugin")]
    os.environ.update(PYTHONPATH=str(TESTS_DIRECTORY / "plugin"), no_proxy="127.0.0.1")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    from cluster import Cluster
    from scenarios import SCENARIOS

    with create_work_directory() as directory, Cluster(directory, options.replicas) as cluster:
        SCENARIOS[options.scenario](cluster, options)


if __name__ == "__main__":
    main()
