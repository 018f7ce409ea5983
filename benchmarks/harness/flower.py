"""Run Flower's processes on loopback, over TLS, in a separate virtual environment."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version

from harness.system import TOOLS_DIRECTORY, find_free_port, is_listening

from wardstar_hub.tls import CertificateAuthority

FLOWER_VERSION = "1.42.0"
TIMEOUT_SECONDS = 600
OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


@cache
def install_flower():
    """Install Flower and this environment's version of torch under .tools. Return the bin directory."""
    bin_directory = TOOLS_DIRECTORY / "flower/bin"
    if not bin_directory.exists():
        subprocess.run([sys.executable, "-m", "venv", bin_directory.parent], check=True)
    packages = f"flwr=={FLOWER_VERSION}", f"torch=={version('torch').partition('+')[0]}"
    subprocess.run([bin_directory / "python", "-m", "pip", "install", "-q", *packages], check=True, capture_output=True)
    return bin_directory


class FlowerDeployment(ExitStack):
    """A copy of the Flower app at `app_directory`, with TLS certificates. Kills its processes on exit."""

    def __init__(self, directory, app_directory):
        super().__init__()
        self.directory, self.bin_directory, self.log_path = directory, install_flower(), directory / "flower.log_path"
        CertificateAuthority(directory).issue_certificate("127.0.0.1")
        shutil.copytree(app_directory, directory / "app")

    def start(self, program, *arguments, home="home"):
        """Start `program` from Flower's environment in a new session, and return the process."""
        env = {"FLWR_HOME": str(self.directory / home), "PATH": f"{self.bin_directory}:{os.defpath}", "PYTHONPATH": ""}
        log_file = self.enter_context(self.log_path.open("ab"))
        process = subprocess.Popen(
            [self.bin_directory / program, *map(str, arguments)],
            env=os.environ | OFFLINE_ENVIRONMENT | env,
            cwd=self.directory / "app",
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
        )
        self.enter_context(process)
        self.callback(kill_process_group, process)
        return process

    def start_runtime(self, sites):
        """Start a SuperLink, and a SuperNode for each of `sites`."""
        port, ca_path, pem_path = find_free_port(), self.directory / "ca.pem", self.directory / "server.pem"
        tls_options = "--ssl-ca-certfile", ca_path, "--ssl-certfile", pem_path, "--ssl-keyfile", pem_path
        self.start("flower-superlink", "--host", "127.0.0.1", "--port", port, *tls_options)
        self.wait_until(lambda: is_listening(port))
        for site in sites:
            link_options = "--superlink", f"127.0.0.1:{port}", "--root-certificates", ca_path
            node_port = find_free_port()
            node_options = "--host", "127.0.0.1", "--port", node_port, "--node-config", f"site='{site}'"
            self.start("flower-supernode", *link_options, *node_options, home=f"home-{site}")
            self.wait_until(lambda port=node_port: is_listening(port))
        (self.directory / "home").mkdir(exist_ok=True)
        link_config = f"[superlink.bench]\naddress = '127.0.0.1:{port}'\nroot-certificates = '{ca_path}'\n"
        (self.directory / "home/config.toml").write_text(f"[superlink]\ndefault = 'bench'\n{link_config}")

    def run_app(self):
        """Submit the app to the SuperLink with `flwr run`."""
        exit_code = self.start("flwr", "run", ".", "bench", "--run-config", f"directory='{self.directory}'").wait()
        assert not exit_code, self.log_path.read_text()

    def wait_until(self, condition):
        """Poll `condition` until it is true. Fail on a timeout, or on a traceback in the log."""
        deadline = time.time() + TIMEOUT_SECONDS
        while not condition():
            log = self.log_path.read_text()
            assert time.time() < deadline and "Traceback" not in log, log[-3000:]
            time.sleep(0.05)


def kill_process_group(process):
    """Kill `process` and its descendants, if they are still running."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
