import subprocess
import sys

from support.requirements import REPOSITORY_ROOT

REFERENCE_DIRECTORY = REPOSITORY_ROOT / "docs/reference"


def read_pages(directory):
    return {path.name: path.read_text(encoding="utf-8").splitlines() for path in directory.glob("*.md")}


def test_reference_pages_are_up_to_date(tmp_path):
    subprocess.run([sys.executable, "-B", REFERENCE_DIRECTORY / "generate.py", tmp_path], check=True)
    assert read_pages(REFERENCE_DIRECTORY) == read_pages(tmp_path), (
        "run `python docs/reference/generate.py`, and commit the pages"
    )


def test_every_input_field_has_a_description():
    pages = read_pages(REFERENCE_DIRECTORY)
    del pages["README.md"], pages["rest.md"]  # Response fields such as `id` need no description.
    for name, lines in pages.items():
        headers = [line for line in lines if line.startswith(("| Field", "| Takes", "| Variable"))]
        assert headers and all(header.endswith("| Meaning |") for header in headers), name
        assert not [line for line in lines if line.endswith("|  |")], f"{name}: describe it in the code"
