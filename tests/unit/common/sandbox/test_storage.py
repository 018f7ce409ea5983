"""Change detection in a script's working copy."""

import os
from pathlib import Path

from wardstar.sandbox.storage import FileDeletion, FileWrite, iter_changes, list_file_versions


def read_content(path, _):
    return path.read_text()


def test_changes_are_writes_followed_by_deletions(tmp_path):
    for name in ("kept", "modified", "deleted"):
        (tmp_path / name).write_text("old")
    baseline = list_file_versions(tmp_path, read_content)
    (tmp_path / "modified").write_text("new")
    (tmp_path / "deleted").unlink()
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested/created").write_text("new")
    assert [(type(change), str(change.path)) for change in iter_changes(tmp_path, baseline, read_content)] == [
        (FileWrite, "modified"),
        (FileWrite, "nested/created"),
        (FileDeletion, "deleted"),
    ]


def test_symlinks_and_pipes_are_not_files(tmp_path):
    (working_copy := tmp_path / "copy").mkdir()
    (tmp_path / "outside").write_text("secret")
    (working_copy / "replaced").symlink_to(tmp_path / "outside")
    (working_copy / "directory").symlink_to(tmp_path)
    os.mkfifo(working_copy / "pipe")
    baseline = {Path("replaced"): "old"}
    assert list(iter_changes(working_copy, baseline, read_content)) == [FileDeletion(Path("replaced"))]


def test_missing_directory_has_no_files(tmp_path):
    assert list_file_versions(tmp_path / "missing", read_content) == {}
