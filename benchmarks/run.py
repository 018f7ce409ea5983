"""Run the benchmarks against their peers, and write the results into docs/measurements.md.

With names, run only those benchmarks and update only their rows. Options after `--` are passed to the benchmark, and
the page is then not updated. Requires Linux, an idle machine, and everything that `.ci/install` installs.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from harness.reporting import ROW_PREFIX
from harness.system import describe_machine

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PAGE_PATH = BENCHMARK_DIRECTORY.parent / "docs/measurements.md"
BENCHMARKS = {
    "rounds": "rounds/run.py legacy",
    "secagg": "rounds/run.py secagg",
    "star": "rounds/run.py star",
    "sites": "rounds/run.py sites",
    "noise": "noise/run.py",
    "start": "interfaces/start.py",
    "interfaces": "interfaces/run.py tables",
    "studies": "interfaces/run.py fhir",
    "views": "fhir/run.py",
    "snapshots": "fhir/snapshots.py",
    "regression": "statistics/speed.py",
    "pytorch": "training/flower.py",
    "opacus": "training/against_opacus.py",
    "large": "training/large.py",
    "synthesis": "synthesis/speed.py",
    "crowd": "load/run.py crowd",
    "history": "load/run.py history",
    "latency": "load/run.py latency",
}


def run_benchmark(name, options):
    """Run benchmark `name` with `options`. Return its output lines, or None if it failed."""
    script, *arguments = BENCHMARKS[name].split()
    env = os.environ | {"PYTHONPATH": str(BENCHMARK_DIRECTORY), "AWS_EC2_METADATA_DISABLED": "true"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"== {name}", flush=True)
    command, lines = [sys.executable, BENCHMARK_DIRECTORY / script, *arguments, *options], []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return None if process.returncode else lines


def update_page(page, name, lines):
    """Return `page` with the rows and table of benchmark `name` replaced by those in its output `lines`."""

    def get_benchmark_name(row):
        return re.fullmatch(r"\| \[(\w+)\].*", row)[1]

    head, rows, tail = re.fullmatch(r"(.*?\n\|---[^\n]*\n)(.*?)(\n## .*)", page, re.DOTALL).groups()
    new_rows = [
        f"| [{name}](#{name}) | {line.removeprefix(ROW_PREFIX)} |" for line in lines if line.startswith(ROW_PREFIX)
    ]
    other_rows = [row for row in rows.splitlines() if get_benchmark_name(row) != name]
    ordered = sorted(other_rows + new_rows, key=lambda row: list(BENCHMARKS).index(get_benchmark_name(row)))
    # If the benchmark's section has a table, replace it with the table that the benchmark printed.
    table = "".join(f"{line}\n" for line in lines if line.startswith("|"))
    tail = re.sub(rf"(\n### {name}\n(?:[^#|\n].*\n|\n)*)(?:\|.*\n)+", lambda match: match[1] + table, tail)
    return head + "".join(f"{row}\n" for row in ordered) + tail


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    names, options, failed = parser.parse_args(sys.argv[1:separator_index]).names, sys.argv[separator_index + 1 :], []
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    for name in names or BENCHMARKS:
        if (lines := run_benchmark(name, options)) is None:
            failed.append(name)
        elif not options:
            page = re.sub(r"(?m)^Machine: .*", f"Machine: {describe_machine()}.", PAGE_PATH.read_text())
            PAGE_PATH.write_text(update_page(page, name, lines))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
