"""The checks of `wardstar node doctor`. Each returns a summary, or raises an error that says how to fix the problem."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial

from wardstar.audit import verify_chain
from wardstar.errors import HubError, WardstarError
from wardstar.filesystem import check_disk_space, lock_directory
from wardstar_node.config import credentials
from wardstar_node.datasets import dictionaries, opt_outs
from wardstar_node.node import Node
from wardstar_node.runtime.round_client import RoundClient, RoundResponse
from wardstar_node.sources.check import check_source

MAX_CLOCK_SKEW_SECONDS = 300
_TEST_UPLOAD_BYTES = 1 << 23


@dataclass(frozen=True)
class CheckResult:
    """The result of one check, with its summary or error message in `text`."""

    subject: str
    passed: bool
    text: str


def run_checks(node: Node) -> Iterator[CheckResult]:
    """Run the checks and yield their results. The clock and upload checks are skipped if the hub check fails."""
    checks: dict[str, Callable[[Node], str]] = {
        "user": _check_user,
        "secrets": _check_secrets,
        "disk": _check_disk,
        "ledger": _check_ledger,
        "hub": _check_hub,
        "clock": _check_clock,
        "large answers": _check_upload,
        **{f"dataset {name}": partial(_check_dataset, name=name) for name in node.config.datasets},
        **{
            f"dictionary {name}": partial(_check_dictionary, name=name)
            for name in node.config.datasets
            if dictionaries.get_dictionary_path(node, name).exists()
        },
        **({} if node.config.datasets else {"datasets": _report_missing_datasets}),
        "opt-outs": _check_opt_outs,
        "sandbox": _check_sandbox,
        "service": _check_service,
    }
    failed_subjects = set()
    for subject, check in checks.items():
        if "hub" in failed_subjects and check in (_check_clock, _check_upload):
            continue
        try:
            yield CheckResult(subject, True, check(node))
        except (WardstarError, OSError) as error:
            failed_subjects.add(subject)
            yield CheckResult(subject, False, str(error))


def _check_user(node: Node) -> str:
    return "root, which a node does not need; prefer an account of its own" if os.geteuid() == 0 else "not root"


def _check_secrets(node: Node) -> str:
    path = node.directory / credentials.CREDENTIALS_FILE
    if path.stat().st_mode & 0o077:
        raise WardstarError(f"others can read {path}; run `chmod 600` on it, then `wardstar node renew`")
    return "readable by their owner alone"


def _check_disk(node: Node) -> str:
    try:
        check_disk_space(node.directory)
    except OSError as error:
        raise WardstarError(f"cannot write ({error.strerror}); free space in {node.directory} and in TMPDIR") from None
    return f"{shutil.disk_usage(node.directory).free / 2**30:,.1f} GiB free"


def _check_ledger(node: Node) -> str:
    if node.ledger.is_unsettled:
        raise WardstarError("restored or replaced, and not yet settled; see `wardstar node budget`")
    verify_chain(node.audit.iter_entries())
    return f"{node.ledger.format_percent(node.ledger.spent)} of the budget spent; the audit log is unbroken"


def _check_hub(node: Node) -> str:
    access, network = node.credentials.access, node.config.network
    with node.connect() as hub:
        route = f"through the proxy {hub.proxy.url.netloc.decode()}" if hub.proxy else "directly"
        try:
            hub.get("/v1/node/mark")
        except HubError as error:
            if error.status:
                raise
            setting = "the environment" if hub.proxy and not network.proxy else "`network.proxy` in node.yaml"
            raise WardstarError(f"{error}. It was tried {route}; {setting} selects the proxy") from None
    trust_anchor = "the hub's own CA" if access.authority else "this system's CAs"
    if network.ca_file:
        trust_anchor += f" and {network.ca_file}"
    return f"{access.url} accepts this node, {route}, verified against {trust_anchor}"


def _check_clock(node: Node) -> str:
    with node.connect() as hub:
        date_header = hub.get("/healthz").headers.get("date")
    if date_header is None:
        raise WardstarError("a proxy removes the hub's Date header; compare the two clocks by hand")
    skew_seconds = abs(parsedate_to_datetime(date_header).timestamp() - time.time())
    if skew_seconds > MAX_CLOCK_SKEW_SECONDS:
        raise WardstarError(
            f"{skew_seconds / 60:.0f} minutes off the hub's, so studies would end at the wrong time; turn on NTP"
        )
    return f"within {skew_seconds + 1:.0f} s of the hub's"


def _check_upload(node: Node) -> str:
    """Upload a large answer for an unknown analysis. The hub reads the entire body before it responds with 409."""
    try:
        with node.connect() as hub, RoundClient(hub, "doctor") as round_client:
            round_client.poll_round(RoundResponse(answer=bytes(_TEST_UPLOAD_BYTES)))
    except HubError as error:
        if error.status == 409:
            return f"{_TEST_UPLOAD_BYTES >> 20} MiB reached the hub"
        if error.status:
            raise
        raise WardstarError(f"{error}. Small requests pass, so lift each proxy's limit on bodies") from None
    raise WardstarError("something other than the hub answered; check the proxy")


def _check_dataset(node: Node, name: str) -> str:
    try:
        opted_out_ids = opt_outs.load_current_opt_outs(node)
    except WardstarError:  # The opt-out check reports this error.
        opted_out_ids = frozenset()
    return check_source(node.config.datasets[name], node.directory, opted_out_ids)


def _check_dictionary(node: Node, name: str) -> str:
    path = dictionaries.get_dictionary_path(node, name)
    return "published" if dictionaries.read_reviewed_dictionary(path) else "a draft, not published"


def _report_missing_datasets(node: Node) -> str:
    raise WardstarError(f"none is offered; add one under `datasets` in {node.directory / 'node.yaml'}")


def _check_opt_outs(node: Node) -> str:
    if not node.config.opt_outs:
        return "no list is configured"
    return f"{len(opt_outs.load_current_opt_outs(node))} on the list"


def _check_sandbox(node: Node) -> str:
    node.config.sandbox.build_runner().check_available()
    return f"the {node.config.sandbox.runner} runner works"


def _check_service(node: Node) -> str:
    try:
        lock_directory(node.directory).close()
    except WardstarError:
        return "running; it reconnects by itself when the hub or the network comes back"
    return "not running; start it with `wardstar node serve`"
