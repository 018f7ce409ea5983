"""Execution of a documentation page from top to bottom, in a temporary directory with the examples and a federation."""

import os
import re
import shlex
import subprocess
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from docs import commands, documents
from docs.exclusions import EXCLUDED_BLOCKS, EXCLUDED_COMMANDS, find_exclusion
from support.federation import build_mean_analysis
from support.requirements import REPOSITORY_ROOT
from support.servers import find_free_port
from wardstar.errors import WardstarError
from wardstar.privacy.keys import compute_fingerprint
from wardstar_cli.hub.local import open_accounts
from wardstar_node.node import Node
from wardstar_node.runtime.health import check_healthy

_RUNNABLE_PATTERN = r'wardstar |python examples/|\$EDITOR |api\(\) \{ curl |(ID=\$\()?api .*"\$HUB/'
_EXTERNAL_ADDRESS_PATTERN = r"https?://(?!127\.0\.0\.1:{port}\b)|\.example\b|\b(?!127\.0\.0\.1\b)\d+(\.\d+){{3}}"


class PageRunner(ExitStack):
    def __init__(self, federation, directory, monkeypatch):
        super().__init__()
        self.federation, self.directory, self._monkeypatch = federation, directory, monkeypatch
        self.home = directory / ".wardstar"
        self.namespace = {}
        """The global namespace that the page's Python blocks share."""
        self.placeholders = {
            "KEY": lambda: federation.key,
            "INVITATION": self._create_invitation,
            "'wardstar://…'": self._create_invitation,
            "NAME": lambda: "dana",
            "FINGERPRINT": lambda: compute_fingerprint(federation.open_node("lyon").credentials.identity.public_key),
            "ID": self._get_pending_analysis_id,
        }
        self._port, self._servers, self._analysis_id = find_free_port(), {}, None
        (directory / "examples").symlink_to(REPOSITORY_ROOT / "examples")
        (directory / ".shell").touch()
        monkeypatch.chdir(directory)
        monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        # Otherwise matplotlib rebuilds its font cache for each page.
        self.export_variables(XDG_CACHE_HOME=Path.home() / ".cache")
        self.export_variables(HOME=directory, WARDSTAR_HOME=self.home, WARDSTAR_HUB_PORT=self._port, EDITOR="cat")

    def export_variables(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def run_block(self, block):
        if block.language == "sh":
            self._run_shell_block(block)
        elif find_exclusion(EXCLUDED_BLOCKS, block.page, block.text):
            pass
        elif block.language == "python":
            self._assert_only_local_addresses(block.text)
            exec(compile(block.text, f"{block.page}, the block at line {block.line}", "exec"), self.namespace)
        elif block.language == "console":
            line, *expected_lines = block.text.splitlines()
            output = self.run_command(line.removeprefix("$ ")).splitlines()
            assert [output_line.split() for output_line in output[: len(expected_lines)]] == [
                output_line.split() for output_line in expected_lines
            ]
        elif block.language == "yaml":
            documents.validate_yaml_block(block)
            if "reviewed: true" in block.text:
                self.federation.publish_dictionary(block.text)
        elif block.language == "json":
            documents.validate_json_block(block)
        else:
            assert block.language == "text", "nothing runs this; mark it sh, console, python, yaml, json or text"
            assert not re.search(r"(?m)^(wardstar|python3?|pytest|docker) ", block.text), "mark commands as sh"

    def _run_shell_block(self, block):
        for line in block.commands:
            commands.check_shell_line(line)
        if exports := list(filter(commands.is_hub_export, block.commands)):
            commands.check_hub_exports(exports, self.directory, self._monkeypatch)
        if not find_exclusion(EXCLUDED_BLOCKS, block.page, block.text):
            for line in block.commands:
                if line not in exports and not find_exclusion(EXCLUDED_COMMANDS, block.page, line):
                    self.run_command(line)

    def run_command(self, line):
        line = self._adapt_command(line)
        assert re.match(_RUNNABLE_PATTERN, line), f"`{line}` cannot run here; list it in tests/docs/exclusions.py"
        self._assert_only_local_addresses(line)
        if serve_match := re.match("wardstar (hub|node) serve", line):
            return self._start_server(serve_match[1], line)
        if restore_match := re.match("wardstar (hub|node) restore", line):
            self._stop_server(restore_match[1])
            (self.home / restore_match[1]).rename(self.home / f"lost-{restore_match[1]}")
        if line == "wardstar node health":  # The docs say that it "passes after a few seconds".
            self.federation.wait_until(self._is_node_healthy, line)
        output = self._run_in_bash(line)
        if line.startswith("wardstar node join") and (config := self.home / "node/node.yaml").exists():
            config.write_text(
                yaml.safe_dump(yaml.safe_load(config.read_text()) | self.federation.build_dataset_config("lyon"))
            )
        return output

    def _adapt_command(self, line):
        """Return `line` with placeholders filled in, [optional parts] removed, and the hub's
        address set to loopback.
        """
        line = re.sub(r" \[--[^]]*\]", "", line)
        line = re.sub(r"hub\.example(:8443)?", f"127.0.0.1:{self._port}", line).replace("0.0.0.0", "127.0.0.1")
        line = re.sub("^systemctl --user enable --now .*/wardstar-node.service$", "wardstar node serve", line)
        return " ".join(
            shlex.quote(self.placeholders[token]()) if token in self.placeholders else token
            for token in line.split(" ")
        )

    def _assert_only_local_addresses(self, text):
        without_keys = re.sub(r"wardstar://\S+", "", text)
        assert not re.search(_EXTERNAL_ADDRESS_PATTERN.format(port=self._port), without_keys), (
            "it names an address that is not ours"
        )

    def _run_in_bash(self, line):
        """Run `line` with a pseudo-terminal as stdin. Variables and functions persist between calls."""
        script = f"set -ae -o pipefail; source ~/.shell\n{line}\n{{ export -p; declare -f; }} >~/.shell"
        master_fd, slave_fd = os.openpty()
        with os.fdopen(master_fd, "wb", buffering=0) as terminal_input, os.fdopen(slave_fd, "rb") as stdin:
            terminal_input.write(b"hub\n" if " join " in line else b"y\n")
            completed = subprocess.run(["bash", "-c", script], stdin=stdin, capture_output=True, text=True, timeout=150)
        assert completed.returncode == 0, f"{line}\n{completed.stdout}{completed.stderr}"
        return completed.stdout

    def _start_server(self, party, line):
        """Start the server of `party`, replacing any previous one. It runs until the page ends."""
        self._stop_server(party)
        with (log := self.directory / f"{party}.log").open("w") as file:
            server = subprocess.Popen(shlex.split(line), stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        self._servers[party] = server
        self.callback(self._stop_server, party)
        self.federation.wait_until(lambda: f"{party} is serving" in log.read_text() or server.poll() is not None, line)
        assert server.poll() is None, f"{line}\n{log.read_text()}"

    def _is_node_healthy(self):
        with suppress(WardstarError):
            return check_healthy(self.home / "node") is None

    def _stop_server(self, party):
        if server := self._servers.pop(party, None):
            server.terminate()
            server.wait()

    def _create_invitation(self):
        site = self.federation.generate_site_name()
        self.callback(open_accounts(self.federation.directory / "hub").revoke_tokens, "reader", site)
        return self.federation.issue_key(site, "invitation")

    def _get_pending_analysis_id(self):
        """Return the id of an analysis that awaits approval at the page's node, submitting it on first use."""
        if not self._analysis_id:
            node, client = Node(self.home / "node"), self.federation.client
            self._analysis_id = client.submit(build_mean_analysis(sites=[node.credentials.site, "berlin"])).id
            self.federation.wait_until(node.request_repository.list_awaiting_decision, "the request")
        return self._analysis_id
