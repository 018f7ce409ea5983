"""Unattended enrolment of a node, and its health probes."""

import os
import threading
import time

import pytest

from support.federation import ProcessFederation, run_cli
from wardstar.errors import HubError, WardstarError
from wardstar_node.admin.enrolment import link_config, open_or_join_node
from wardstar_node.governance import rollback_detection
from wardstar_node.runtime import health


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with ProcessFederation(tmp_path_factory.mktemp("federation")) as started_federation:
        yield started_federation


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "given.yaml").write_text("noise_by: sites\n")
    return path


def test_the_invitation_is_needed_once(federation, tmp_path, config):
    link_config(node_directory := tmp_path / "node", config)
    with pytest.raises(WardstarError, match="has not joined, and needs its invitation"):
        open_or_join_node(node_directory, invitation := tmp_path / "invitation", "it")
    invitation.write_text(federation.issue_key("berlin", "invitation") + "\r\n", encoding="utf-8-sig")
    credentials = open_or_join_node(node_directory, invitation, "it").credentials

    link_config(empty := tmp_path / "empty", config)
    with pytest.raises(HubError, match="has been used"):
        open_or_join_node(empty, invitation, "it")
    invitation.unlink()
    assert open_or_join_node(node_directory, invitation, "it").credentials.access == credentials.access


def test_an_interrupted_join_gives_a_site_no_second_budget(federation, tmp_path, config, monkeypatch):
    def join_hub(node_directory):
        link_config(node_directory, config)
        invitation.write_text(federation.issue_key("lyon", "invitation"))
        return open_or_join_node(node_directory, invitation, "it")

    def raise_hub_error(*_):
        raise HubError("cut off")

    invitation = tmp_path / "invitation"
    join_hub(first := federation.directory / "lyon")
    federation.start("lyon", "node", "serve")
    federation.wait_until(lambda: not run_cli("node", "health", "--dir", first, check=False).returncode, "health")
    federation.kill("lyon")
    assert "no node is serving" in run_cli("node", "health", "--alive", "--dir", first, check=False).stderr

    with monkeypatch.context() as patch, pytest.raises(HubError, match="cut off"):
        patch.setattr(rollback_detection, "is_foreign_checkpoint", raise_hub_error)
        join_hub(second := tmp_path / "second")
    with pytest.raises(WardstarError, match="interrupted"):
        open_or_join_node(second, None, "it")
    assert open_or_join_node(second, invitation, "it").ledger.is_unsettled


def test_existing_config_file_is_never_replaced(tmp_path, config):
    (existing_config := tmp_path / "node.yaml").write_text("noise_by: hub\n")
    with pytest.raises(WardstarError, match="differs"):
        link_config(tmp_path, config)
    (alias := tmp_path / "alias").symlink_to(tmp_path)
    link_config(tmp_path, alias / "node.yaml")
    assert existing_config.read_text() == "noise_by: hub\n"

    existing_config.write_text(config.read_text())  # A restored backup holds a regular file with the same content.
    link_config(tmp_path, config)
    assert existing_config.readlink() == config


@pytest.mark.parametrize(
    ("errors", "has_reported", "cause"),
    [({}, False, "not reported"), ({"a": "no hub", "b": "no hub", "c": "é" * 5000}, True, "^no hub; é")],
)
def test_node_with_errors_is_alive_but_unhealthy(tmp_path, errors, has_reported, cause):
    health.start_heartbeat(tmp_path, errors, lambda: has_reported, stopping := threading.Event())
    try:
        health.check_alive(tmp_path)
        with pytest.raises(WardstarError, match=cause):
            health.check_healthy(tmp_path)
    finally:
        stopping.set()


def test_a_frozen_node_is_not_alive(tmp_path):
    frozen, resumed = threading.Event(), threading.Event()

    def has_reported():
        if threading.current_thread().daemon:
            frozen.set()
            resumed.wait()
        return True

    health.start_heartbeat(tmp_path, {}, has_reported, resumed)
    try:
        frozen.wait()
        health.check_healthy(tmp_path)
        os.utime(tmp_path / health.HEALTH_FILE, (0, time.time() - health.HEARTBEAT_TIMEOUT_SECONDS - 1))
        with pytest.raises(WardstarError, match="no heartbeat"):
            health.check_alive(tmp_path)
    finally:
        resumed.set()
