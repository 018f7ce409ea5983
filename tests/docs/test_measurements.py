import runpy

from support import requirements

PAGE = """# Measurements

| Benchmark | Work |
|---|---|
| [rounds](#rounds) | old |
| [latency](#latency) | kept |

## Methods

### rounds

Its method.

### interfaces

Its method.

| Seconds |
|---|

### views
"""


def test_a_benchmark_replaces_its_own_rows_and_table(monkeypatch):
    monkeypatch.syspath_prepend(requirements.REPOSITORY_ROOT / "benchmarks")
    update_page = runpy.run_path(str(requirements.REPOSITORY_ROOT / "benchmarks/run.py"))["update_page"]
    page = update_page(PAGE, "rounds", ["Figure: new", "chatter", "| stray |"])
    page = update_page(page, "interfaces", ["| Times |", "|---|", "| 1 |", "Figure: added"])
    assert page == PAGE.replace("| old |", "| new |\n| [interfaces](#interfaces) | added |").replace(
        "| Seconds |\n|---|\n", "| Times |\n|---|\n| 1 |\n"
    )
