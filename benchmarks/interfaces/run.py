"""Time each kind of analysis through each interface, from the call to the result, at increasing data sizes."""

import argparse
import json
import math
import runpy
import statistics
from functools import partial

import numpy as np
import pandas as pd
import yaml
from harness import reporting
from harness.federation import BenchmarkFederation
from harness.system import REPOSITORY_ROOT, create_work_directory, get_peak_mib, time_call

from wardstar import run_study, simulate, simulate_study
from wardstar.api.connection import HubCredentials
from wardstar.studies.study_file import read_study

SITES = ("berlin", "lyon", "porto")
NUMERIC_VARIABLES = {"age": {"range": [18, 100]}, "systolic": {"range": [60, 260]}, "bmi": {"range": [10, 60]}}
CATEGORICAL_VARIABLES = {"sex": {"levels": ["female", "male"]}, "arm": {"levels": ["usual", "new"]}}
SURVIVAL_PARAMS = {"time": "days", "event": "died"}
VARIABLES = NUMERIC_VARIABLES | CATEGORICAL_VARIABLES | {"days": {"range": [0, 3650]}, "died": {"levels": [0, 1]}}
GLM_PARAMS = {"family": "binomial", "formula": "died ~ age + bmi + sex + arm"}
PARAMS = {
    "count": {},
    "mean": {"column": "age"},
    "variance": {"column": "age"},
    "quantiles": {"column": "systolic", "at": [0.25, 0.5, 0.75]},
    "histogram": {"column": "bmi"},
    "crosstab": {"rows": "sex", "columns": "died"},
    "correlation": {"columns": list(NUMERIC_VARIABLES)},
    "compare": {"column": "systolic", "group": "arm"},
    "table1": {"columns": [*NUMERIC_VARIABLES, "sex"], "by": "arm"},
    "pca": {"columns": list(NUMERIC_VARIABLES)},
    "glm": GLM_PARAMS,
    "glm, exact": GLM_PARAMS,
    "kaplan_meier": SURVIVAL_PARAMS | {"by": "arm"},
    "logrank": SURVIVAL_PARAMS | {"by": "arm"},
    "cox": SURVIVAL_PARAMS | {"formula": "age + sex + arm"},
    "cox, exact": SURVIVAL_PARAMS | {"formula": "age + sex + arm"},
    "train": {"model": "logistic", "target": "died", "features": [*NUMERIC_VARIABLES, *CATEGORICAL_VARIABLES]},
    "synthesize": {"rows": 10_000},
    "star": {"script": (REPOSITORY_ROOT / "examples/count_patients.py").read_text()},
}

TUTORIAL_DIRECTORY = REPOSITORY_ROOT / "examples/tutorial"


def generate_patients(row_count, seed):
    """Return a data frame of `row_count` random patients."""
    rng = np.random.default_rng(seed)
    age, is_new_arm = rng.uniform(25, 95, row_count).round(), rng.random(row_count) < 0.5
    death_day = rng.exponential(3000 * np.exp((60 - age) / 25 + 0.3 * is_new_arm))
    censoring_day = rng.uniform(200, 3650, row_count)
    columns = {
        "age": age,
        "systolic": rng.normal(100 + age / 2, 15).round(),
        "bmi": np.where(rng.random(row_count) < 0.05, np.nan, rng.lognormal(3.3, 0.15, row_count).round(1)),
        "sex": rng.choice(["female", "male"], row_count),
        "arm": np.where(is_new_arm, "new", "usual"),
        "days": np.minimum(death_day, censoring_day).astype(int),
        "died": (death_day <= censoring_day).astype(int),
    }
    return pd.DataFrame(columns)


def build_table_suite(row_count, directory):
    """Return a data frame for each site, and the analyses by name."""
    analyses = {}
    for name, params in PARAMS.items():
        method, _, exact = name.partition(", ")
        fields = {"variables": VARIABLES, "privacy": exact or {"epsilon": 3.0, "delta": 1e-7}}
        analyses[name] = {"method": method, "params": params} | ({} if method == "star" else fields)
    return {site: generate_patients(row_count, seed) for seed, site in enumerate(SITES)}, analyses


def build_fhir_suite(row_count, directory):
    """Write the tutorial's FHIR files under `directory`. Return each site's directory, and the analyses by name."""
    runpy.run_path(str(TUTORIAL_DIRECTORY / "make_patients.py"))["main"](directory / "fhir", row_count)
    study = read_study(TUTORIAL_DIRECTORY / "study.yaml")
    documents = {
        "attrition": study.build_analysis("attrition").analysis,
        "cox": study.build_analysis("crude").analysis,
        "study": study,
    }
    analyses = {name: document.model_dump(mode="json", exclude_defaults=True) for name, document in documents.items()}
    return {site: directory / "fhir" / site for site in SITES}, analyses


SUITES = {"tables": (build_table_suite, [1000, 30_000, 300_000]), "fhir": (build_fhir_suite, [400, 4000, 40_000])}
IN_PROCESS = "`simulate()`"


def build_runners(federation, http, analysis):
    """Return, by interface name, a function that runs `analysis` and returns its status, or None if unsupported."""
    (analysis_path := federation.directory / "analysis.yaml").write_text(yaml.safe_dump(analysis, sort_keys=False))
    site_paths, is_study = list(federation.data_paths.values()), "analyses" in analysis
    site_options = [f"--site={path}" for path in site_paths]
    run_with_client = partial(run_study, federation.client) if is_study else federation.client.run

    def run_with_rest():
        analysis_id = http.post("/v1/analyses", json=analysis).json()["id"]
        http.get(f"/v1/analyses/{analysis_id}/events", timeout=None)
        return http.get(f"/v1/analyses/{analysis_id}/result").json()["status"]

    def run_with_cli(*arguments):
        return json.loads(federation.run_cli(*arguments, "--json"))["status"]

    return {
        IN_PROCESS: lambda: (simulate_study if is_study else simulate)(analysis_path, site_paths).status,
        "`wardstar simulate`": lambda: run_with_cli("simulate", analysis_path, *site_options),
        "client": lambda: run_with_client(analysis_path).status,
        "REST": None if is_study else run_with_rest,  # The hub has no route for a whole study.
        "`wardstar run`": lambda: run_with_cli("run", analysis_path),
    }


def time_analysis(run):
    """Return the seconds that `run` takes to complete its analysis, or NaN if `run` is None."""

    def run_and_check():
        assert run() == "completed"

    return time_call(run_and_check) if run else math.nan


def measure_suite(build_suite, row_count, analysis_names):
    """Return the seconds by analysis and interface, and one node's peak MiB. No `analysis_names` means all."""
    with create_work_directory() as directory:
        data, analyses = build_suite(row_count, directory)
        with (
            BenchmarkFederation(directory, data, budget={"epsilon": 1000}) as federation,
            federation.approve_automatically(),
            HubCredentials.from_key(federation.key).connect() as http,
        ):
            seconds = {}
            for name in analysis_names or analyses:
                runners = build_runners(federation, http, analyses[name] | {"dataset": "patients"})
                seconds[name] = {interface: time_analysis(run) for interface, run in runners.items()}
                if build_suite is build_table_suite:  # These runs are short and noisy, so take the median of three.
                    repeats = (time_analysis(runners[IN_PROCESS]) for _ in range(2))
                    seconds[name][IN_PROCESS] = statistics.median([seconds[name][IN_PROCESS], *repeats])
            return seconds, get_peak_mib(federation.processes[SITES[0]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--rows", type=int, nargs="+", help="Patients at each site.")
    parser.add_argument("--analyses", nargs="+", help="Analyses to run, by their names in the printed table.")
    options = parser.parse_args()
    build_suite, sizes = SUITES[options.suite]
    sizes = options.rows or sizes
    results, peak_mib = zip(
        *(measure_suite(build_suite, row_count, options.analyses) for row_count in sizes), strict=True
    )

    interface_names = list(next(iter(results[0].values())))
    size_labels = " / ".join(f"{row_count:,}" for row_count in sizes)
    print(f"| Seconds at {size_labels} patients a site |", " | ".join(interface_names), "|")
    print("|---" + "|--:" * len(interface_names) + "|")
    for method in results[0]:
        cells = (" / ".join(f"{seconds[method][name]:.2f}" for seconds in results) for name in interface_names)
        print(f"| {method} |", " | ".join("" if "nan" in cell else cell for cell in cells), "|")
    if len(results) > 1:
        smaller, larger = (pd.DataFrame(seconds).stack().dropna() for seconds in results[-2:])
        worst, growth = (larger / smaller).idxmax(), math.ceil(sizes[-1] / sizes[-2])
        workload = f"{growth} times the patients: the steepest rise in time ({worst[1]}, {worst[0]})"
        reporting.report_ratio(workload, larger[worst], "as long", smaller[worst], growth)
        reporting.report_ratio(
            "A node's memory then", peak_mib[-1], "as much", peak_mib[-2], growth, reporting.format_mib
        )


if __name__ == "__main__":
    main()
