import os
import tarfile
from types import SimpleNamespace

import pytest

from support.federation import build_script_analysis
from support.scripts import build_star_script
from wardstar_node.datasets import script_storage

SAVE_AND_COUNT_SOURCE = """\
import time
self.seen = getattr(self, "seen", []) + [len(self.flame.get_intermediate_data("local", tag="t"))]
self.flame.save_intermediate_data(0, "local", tag="t")
time.sleep(0.1)
return self.seen"""


def test_replay_sees_the_initial_files_and_the_next_script_sees_all_saved_files(federation, tmp_path):
    federation.add_site("berlin", [(n, 50) for n in range(9)], allow_exact=True, min_sites=1)
    federation.wait_until_online()
    source = build_star_script(
        SAVE_AND_COUNT_SOURCE, "return analysis_results[0]", "len(result) == 12", simple_analysis=False
    )
    federation.approve_request(id := federation.client.submit(build_script_analysis(source)).id)
    federation.wait_until(lambda: federation.client.status(id).rounds >= 3, "three rounds")
    federation.kill("berlin")
    assert federation.client.status(id).rounds < 11
    federation.restart("berlin")
    assert federation.client.wait(id).result == list(range(12))
    assert federation.run(
        build_script_analysis(build_star_script(SAVE_AND_COUNT_SOURCE, "return analysis_results[0]"))
    ).result == [12]

    (federation.directory / "berlin/scripts/.working").mkdir(exist_ok=True)
    federation.run_node_command("berlin", "backup", tmp_path / "node.tar.gz")
    with tarfile.open(tmp_path / "node.tar.gz") as archive:
        names = [name for name in archive.getnames() if name.startswith("scripts/")]
    assert sum(id in name for name in names) == 12 and not any(".working" in name for name in names)


@pytest.fixture
def node(tmp_path):
    return SimpleNamespace(directory=tmp_path, request_repository={})


def start_script(node, id):
    specification = SimpleNamespace(dataset="patients")
    node.request_repository[id] = SimpleNamespace(id=id, requester="alice", specification=specification, is_open=True)
    return script_storage.create_working_copy(node, node.request_repository[id])


def finish_scripts(node, *ids):
    for id in ids:
        node.request_repository[id].is_open = False
    script_storage.commit_finished_scripts(node)


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if not path.is_dir()}


def test_concurrent_scripts_keep_separate_baselines_and_merge_their_changes(node):
    first = start_script(node, "first")
    for name in "abc":
        (first / name).write_text("old")
        os.utime(first / name, (5, 5))
    finish_scripts(node, "first")
    one, two = start_script(node, "one"), start_script(node, "two")
    (one / "a").write_text("one")
    (one / "b").write_text("one")
    (two / "before the crash").write_text("two")
    finish_scripts(node, "one")
    restarted = start_script(node, "two")
    assert read_files(restarted) == dict.fromkeys("abc", "old")
    assert (restarted / "a").stat().st_mtime == 5
    (restarted / "b").unlink()
    (restarted / "c").unlink()
    (restarted / "d").write_text("two")
    finish_scripts(node, "two")
    assert not list(node.directory.glob("scripts/.working/*"))
    assert read_files(start_script(node, "last")) == {"a": "one", "b": "one", "d": "two"}


def test_symlinks_pipes_and_conflicting_names_are_skipped(node):
    (node.directory / "credentials.json").write_text("secret")
    one, two = start_script(node, "one"), start_script(node, "two")
    (one / "file").symlink_to(node.directory / "credentials.json")
    (one / "folder").symlink_to(node.directory)
    os.mkfifo(one / "pipe")
    (one / "clash").write_text("one")
    (two / "clash").mkdir()
    (two / "clash/inner").write_text("two")
    (two / ("n" * 255)).write_text("two")
    finish_scripts(node, "one")
    finish_scripts(node, "two")
    assert read_files(start_script(node, "last")) == {"clash": "one", "n" * 255: "two"}
