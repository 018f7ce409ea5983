"""Persistent storage for the files that analyzers save for later scripts.

An analyzer works on a copy. After a crash its rounds are replayed, so it must see the files as they were at its first
start, without those that it has saved since. Its changes are committed when the analysis ends.
"""

import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from wardstar.filesystem import create_private_directory, sync_directory
from wardstar.sandbox.storage import FileWrite, is_disk_error, iter_changes, list_file_versions
from wardstar_node.node import Node
from wardstar_node.store.requests import RequestRecord

SCRIPTS_DIRECTORY = "scripts"
_WORKING_DIRECTORY = f"{SCRIPTS_DIRECTORY}/.working"
_lock = threading.Lock()

log = structlog.get_logger()


def create_working_copy(node: Node, record: RequestRecord) -> Path:
    """Return a fresh copy of the requester's files for the dataset, as they were when the analysis first started."""
    persistent_directory = _get_persistent_directory(node, record)
    working_directory = node.directory / _WORKING_DIRECTORY / record.id
    with _lock:
        _discard_copy(working_directory / "copy")
        if not (working_directory / "start").exists():
            with _build_directory_atomically(working_directory / "start") as baseline_directory:
                for name in list_file_versions(persistent_directory, _get_file_version):
                    create_private_directory((baseline_directory / name).parent)
                    # Safe, because persistent files are replaced and never modified in place.
                    (baseline_directory / name).hardlink_to(persistent_directory / name)
        with _build_directory_atomically(working_directory / "copy") as copy_directory:
            # Preserves modification times, which order the intermediate data and reveal changes.
            shutil.copytree(working_directory / "start", copy_directory, dirs_exist_ok=True)
            for path in copy_directory.rglob("*"):
                # A container may run as another user. The private parent directories deny access to other users.
                path.chmod(0o777)
    return working_directory / "copy"


def commit_finished_scripts(node: Node) -> None:
    """Commit the changes of every script that has ended, successfully or not, and delete its working directory."""
    for working_directory in (node.directory / _WORKING_DIRECTORY).glob("*"):
        if (record := node.request_repository.get(working_directory.name)) is None or not record.is_open:
            with _lock:
                if record:
                    _commit_changes(working_directory, _get_persistent_directory(node, record))
                _discard_copy(working_directory / "copy")
                _remove_tree(working_directory)


def list_backup_paths(node: Node) -> list[str]:
    """Return the persistent directories to back up, relative to the node directory."""
    return [f"{SCRIPTS_DIRECTORY}/{path.name}" for path in (node.directory / SCRIPTS_DIRECTORY).glob("[!.]*")]


def _get_persistent_directory(node: Node, record: RequestRecord) -> Path:
    # The operator may have symlinked the directory, and listing it would not follow the link.
    return (node.directory / SCRIPTS_DIRECTORY / record.requester / str(record.specification.dataset)).resolve()


def _commit_changes(working_directory: Path, persistent_directory: Path) -> None:
    """Apply the script's changes, but keep a deleted file that another script has since replaced."""
    if not (working_directory / "copy").exists():
        return
    baseline = list_file_versions(working_directory / "start", _get_file_version)
    with _ignore_path_errors(working_directory):
        persistent_versions = list_file_versions(persistent_directory, _get_file_version)
        for change in iter_changes(working_directory / "copy", baseline, _get_file_version):
            with _ignore_path_errors(working_directory):
                if isinstance(change, FileWrite):
                    _persist_file(change, working_directory / "link", persistent_directory)
                elif persistent_versions.get(change.path) == baseline[change.path]:
                    (persistent_directory / change.path).unlink()


def _persist_file(write: FileWrite, temporary_link: Path, persistent_directory: Path) -> None:
    temporary_link.unlink(missing_ok=True)
    os.link(write.path.name, temporary_link, src_dir_fd=write.parent_descriptor, follow_symlinks=False)
    # Check the link itself: a script that is still running may have replaced the file with a symlink.
    if stat.S_ISREG(temporary_link.lstat().st_mode):
        temporary_link.chmod(0o600)
        _fsync_path(temporary_link)
        create_private_directory((target := persistent_directory / write.path).parent)
        sync_directory(temporary_link.replace(target).parent)


def _discard_copy(copy_directory: Path) -> None:
    """Rename the copy before deleting it. After a crash, a partial copy would look like deletions by the script."""
    if copy_directory.exists():
        discarded_path = copy_directory.rename(tempfile.mkdtemp(dir=copy_directory.parent))
        sync_directory(copy_directory.parent)
        _remove_tree(discarded_path)


@contextmanager
def _build_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, then sync it and rename it to `directory`."""
    create_private_directory(directory.parent)
    with tempfile.TemporaryDirectory(dir=directory.parent) as name:
        yield (temporary_directory := Path(name))
        for path in (*temporary_directory.rglob("*"), temporary_directory):
            _fsync_path(path)
        temporary_directory.rename(directory)
    sync_directory(directory.parent)


@contextmanager
def _ignore_path_errors(working_directory: Path) -> Iterator[None]:
    """Log and suppress errors that a script's file names, nesting or permissions cause. Disk errors propagate."""
    try:
        yield
    except (OSError, RecursionError) as error:
        if is_disk_error(error):
            raise
        log.warning(
            "cannot persist some of a script's files", analysis=working_directory.name, cause=type(error).__name__
        )


def _get_file_version(_: Path, file_stat: os.stat_result) -> tuple[int, int]:
    return file_stat.st_mtime_ns, file_stat.st_size


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_tree(directory: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(directory, ignore_errors=True)
