"""Timing, memory, port and temporary directory helpers. Linux only."""

import os
import platform
import re
import socket
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools"


def describe_machine():
    """Return the CPU, memory and Python version as one line."""
    model_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = f"{os.cpu_count()} cores of {model_match[1] if model_match else platform.machine()}"
    return f"{processor}, {memory_gib:.0f} GiB, Linux, Python {platform.python_version()}"


@contextmanager
def create_work_directory():
    """Yield a temporary directory under .tools, because /tmp may be a tmpfs."""
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS_DIRECTORY) as directory:
        yield Path(directory)


def time_call(function):
    """Call `function` and return the wall-clock time in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_medians(repeat_count, *measurements):
    """Call each of `measurements` `repeat_count` times, and return the median of each one's results.

    The calls are interleaved, so that a temporary slowdown of the machine affects all of them.
    """
    runs = [[measure() for measure in measurements] for _ in range(repeat_count)]
    return [statistics.median(samples) for samples in zip(*runs, strict=True)]


def get_peak_mib(process):
    """Return the peak resident memory of the running `process` in MiB."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def find_free_port():
    """Return an unused TCP port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    """Return whether `port` on loopback accepts TCP connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
