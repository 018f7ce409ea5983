"""The supervisor's measurements of a process group's memory, CPU time and scratch directory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from wardstar.sandbox.limits import MAX_SCRATCH_FILES

_PROCESS_EXITED_ERRORS = (FileNotFoundError, ProcessLookupError)


def list_threads_by_process(group_id: int) -> list[list[str]]:
    """Return, for each process in the process group, the /proc directories of its threads."""
    processes = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(*_PROCESS_EXITED_ERRORS, PermissionError):
            if os.getpgid(int(name)) == group_id:
                processes.append([entry.path for entry in os.scandir(f"/proc/{name}/task")])
    return processes


def exceeds_memory(processes: list[list[str]], max_bytes: int) -> bool:
    """Return whether `processes` together use more than `max_bytes` of anonymous, shared and swapped memory."""
    # RSS is fast to read but counts a shared page once per fork, so the slower PSS confirms an excess.
    return (
        sum(map(_read_resident_bytes, processes)) > max_bytes
        and sum(map(_read_proportional_bytes, processes)) > max_bytes
    )


def _read_resident_bytes(threads: list[str]) -> int:
    return _sum_proc_fields(threads, "status", rb"RssAnon|RssShmem|VmSwap|VmPTE")


def _read_proportional_bytes(threads: list[str]) -> int:
    try:
        proportional_bytes = _sum_proc_fields(threads, "smaps_rollup", rb"Pss_Anon|Pss_Shmem|SwapPss")
        return proportional_bytes + _sum_proc_fields(threads, "status", b"VmPTE")
    except PermissionError:
        return _read_resident_bytes(threads)


def _sum_proc_fields(threads: list[str], file: str, fields: bytes) -> int:
    for thread in threads:  # The main thread may have exited while other threads continue.
        with suppress(*_PROCESS_EXITED_ERRORS):
            if sizes := re.findall(rb"(?m)^(?:%b):\s*(\d+) kB" % fields, Path(thread, file).read_bytes()):
                return sum(map(int, sizes)) << 10
    return 0


def read_cpu_times(processes: list[list[str]]) -> dict[str, list[bytes]]:
    """Return the raw CPU time fields of each thread's `stat` file, keyed by its /proc directory."""
    times = {}
    for threads in processes:
        for thread in threads:
            with suppress(*_PROCESS_EXITED_ERRORS):
                times[thread] = Path(thread, "stat").read_bytes().rpartition(b")")[2].split()[11:15]
    return times


def exceeds_scratch(scratch: Path, max_bytes: int) -> bool:
    """Return whether `scratch` exceeds `max_bytes` or MAX_SCRATCH_FILES entries, or cannot be measured."""
    directories, total_bytes, entry_count = [str(scratch)], 0, 0
    while directories:
        try:
            with os.scandir(directories.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        total_bytes += entry.stat(follow_symlinks=False).st_blocks * 512
                    entry_count += 1
                    if total_bytes > max_bytes or entry_count > MAX_SCRATCH_FILES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            return True
    return False
