"""Every fenced block in the documentation either runs here or is listed in `exclusions`."""

import re

import pytest

from docs import commands
from docs.blocks import PAGES, Block, find_inline_code, parse_blocks
from docs.exclusions import EXCLUDED_BLOCKS, EXCLUDED_COMMANDS, find_exclusion
from docs.fixtures import prepare_page
from docs.page_runner import PageRunner
from support.requirements import REPOSITORY_ROOT
from wardstar import WardstarError


@pytest.fixture
def page_runner(hospitals, tmp_path, monkeypatch):
    with PageRunner(hospitals, tmp_path, monkeypatch) as runner:
        yield runner


@pytest.mark.parametrize("page", list(filter(parse_blocks, PAGES)))
def test_page_examples_run(page, page_runner):
    prepare_page(page_runner, page)
    for block in parse_blocks(page):
        print(f"{page}:{block.line}")  # On failure, the last printed line locates the block.
        page_runner.run_block(block)


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_prose_exist(page):
    for code in find_inline_code(page):
        if re.match(r"(\w+=\S+ )*(python|pytest) ", code):
            commands.check_shell_line(" ".join(code.split()))
        else:
            commands.check_wardstar_calls(code)


def test_exclusions_are_used_and_name_existing_tests():
    blocks = [block for page in PAGES for block in parse_blocks(page)]
    used = {find_exclusion(EXCLUDED_BLOCKS, block.page, block.text) for block in blocks}
    used |= {find_exclusion(EXCLUDED_COMMANDS, block.page, line) for block in blocks for line in block.commands}
    for row in (*EXCLUDED_BLOCKS, *EXCLUDED_COMMANDS):
        assert row in used
        if not row[2].startswith("only checked: "):
            file, _, test = row[2].partition("::")
            text = (REPOSITORY_ROOT / file).read_text()
            assert not test or f"def {test}(" in text, row


@pytest.mark.parametrize(
    ("language", "text", "expected_message"),
    [
        ("", "wardstar sites", "nothing runs this"),
        ("text", "wardstar sites", "mark commands"),
        ("sh", "true", "cannot run here"),
        ("sh", "wardstar node sleep", "there is no `wardstar node sleep`"),
        ("sh", 'wardstar login "$(wardstar hub token a --for ever)"', "has no --for"),
        ("sh", "python benchmarks/absent.py", "there is no benchmarks/absent.py"),
        ("sh", "pytest -s tests/docs", "add -n 0"),
        ("sh", "export WARDSTAR_HUB_S3=bucket", "no hub reads"),
        ("sh", "wardstar plan absent.yaml", "cannot read absent.yaml"),
        ("python", "hub = 'https://hub.example'", "not ours"),
        ("python", "host = '192.0.2.1'", "not ours"),
        ("yaml", "# examples/mean_age.yaml\nmethod: count", "differs"),
        ("yaml", "where: {age: {over: 3}}", "over"),
        ("yaml", "min_cohorts: 3", "min_cohort"),
        ("json", '{"status": "failed", "method": "mean", "sites": [], "cause": ""}', "other fields"),
    ],
)
def test_invalid_block_fails(page_runner, language, text, expected_message):
    with pytest.raises((AssertionError, WardstarError), match=expected_message):
        page_runner.run_block(Block("docs/new.md", 1, language, text))
