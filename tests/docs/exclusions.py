"""The blocks and commands that `PageRunner` skips. Skipped shell lines still pass through `check_shell_line`.

Each row holds a page (`*` for any), a pattern, and the test that covers it or the reason why none does.
"""

import re
from fnmatch import fnmatch

_COMPOSE = "tests/system/deploy/test_compose.py::"
_PRODUCTION = "tests/system/deploy/test_production.py::"
_BUNDLE = _PRODUCTION + "test_the_bundle_installs_with_no_network_and_no_root"
_INSTALL = "tests/system/end_to_end/test_install.py::test_installed_copy_runs_demo_script_and_plug_in"
_REPLICAS = "tests/system/replicas/test_failover.py::test_any_replica_serves_progress_and_site_statuses"
_POSTGRES = "tests/system/replicas/test_operation.py::"
_NO_SYSTEMD = "only checked: it needs root or a running systemd"

EXCLUDED_BLOCKS = [
    # These tests read the block from the page.
    (
        "docs/tutorial.md",
        "examples/tutorial/study.yaml",
        "tests/system/studies/test_tutorial.py::test_tutorial_recovers_the_effect_in_simulation_and_on_nodes",
    ),
    ("docs/deploy.md", "^image: ", "tests/system/deploy/test_charts.py::test_the_documented_values_work"),
    (
        "docs/operations.md",
        "^server {",
        "tests/system/network/test_proxies.py::test_long_poll_is_not_cut_by_proxy_timeouts",
    ),
    ("docs/operations.md", "^upstream hub", _REPLICAS),
    # These tests reimplement the same steps. No pod is scheduled, so `kubectl exec` is never run.
    ("docs/compose.md", "^(OFFLINE=1 )?docker compose up", _COMPOSE + "test_a_private_mean_is_near_the_truth"),
    ("docs/compose.md", "node approve", _COMPOSE + "test_a_script_runs_once_every_steward_has_approved_it"),
    ("docs/compose.md", "hub token", _COMPOSE + "test_a_researcher_on_the_host_uses_the_command_line_and_curl"),
    ("docs/compose.md", "^(docker build|python3 -m pip wheel)", "tests/system/deploy/prepare"),
    ("docs/compose.md", "^tests/system/deploy/prepare", ".ci/run"),
    ("*", "^(deploy/bundle/make|sha256sum --check wardstar-)", _BUNDLE),
    (
        "docs/deploy.md",
        "docker volume create",
        _PRODUCTION + "test_a_hospital_joins_a_hub_on_postgres_and_keeps_its_ledger",
    ),
    (
        "docs/deploy.md",
        "helm install node",
        "tests/system/deploy/test_charts.py::test_volume_claim_survives_upgrade_and_reinstall",
    ),
    ("docs/operations.md", "--peer-port", _REPLICAS),
    (
        "docs/operations.md",
        "^pg_dump",
        _POSTGRES + "test_commands_work_from_any_directory_and_restore_keeps_ca",
    ),
    (
        "docs/console.md",
        '"waiting"',
        "tests/system/console/test_notifications.py::test_webhook_is_retried_without_blocking_or_duplicates",
    ),
    ("docs/deploy.md", "sudo |systemctl ", _NO_SYSTEMD),
]

EXCLUDED_COMMANDS = [
    ("README.md", r"^python3 -m venv .*/pytest$", ".ci/run"),
    ("*", r"^python3 -m venv .*/pip install \. |^source \.venv/bin/activate$", _INSTALL),
    ("docs/guides/hospital.md", "^loginctl ", _NO_SYSTEMD),
    ("*", r"^(\w+=\S+ )*(pytest |python tests/)", "only checked: the test suite runs a short form of it"),
    ("*", "^python benchmarks/", "only checked: a benchmark takes minutes, and a quiet machine"),
]


def find_exclusion(rows, page, text):
    return next((row for row in rows if fnmatch(page, row[0]) and re.search(row[1], text)), None)
