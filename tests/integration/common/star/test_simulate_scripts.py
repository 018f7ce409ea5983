import pytest

from support.federation import build_script_analysis
from support.scripts import build_star_script
from wardstar import simulate
from wardstar.errors import InvalidInputError, SandboxError, ScriptError
from wardstar.sandbox.process import ProcessRunner


@pytest.fixture
def sites(tmp_path):
    for name, content in {"a.csv": "x\n1\n2\n", "b.csv": "x\n3\n"}.items():
        (tmp_path / name).write_text(content)
    return sorted(tmp_path.glob("*.csv"))


def test_every_round_is_noised_before_release_and_charged(sites):
    source = build_star_script(
        analyze="assert aggregator_results is None or aggregator_results % 1\nreturn 1",
        converged="(result % 1 or 1 / 0) and self.num_iterations >= 3",
        simple_analysis=False,
        epsilon=0.5,
        sensitivity=1,
    )
    outcome = simulate(build_script_analysis(source), sites)
    assert (outcome.rounds, outcome.privacy.epsilon, outcome.privacy.sensitivity) == (4, 2, "declared")


def test_analysis_budget_caps_script_rounds(sites):
    source = build_star_script(converged="False", simple_analysis=False, epsilon=0.1, sensitivity=1)
    outcome = simulate(build_script_analysis(source, privacy={"epsilon": 0.3}), sites)
    assert (outcome.rounds, outcome.privacy.epsilon) == (3, pytest.approx(0.3))
    assert "had not converged" in outcome.warnings[0]


def test_script_with_final_or_no_noise_is_exact(sites):
    exact, final = (
        simulate(build_script_analysis(build_star_script(**settings)), sites)
        for settings in ({}, {"epsilon": 1, "sensitivity": 1, "noise": "final"})
    )
    assert (exact.privacy, exact.result, final.privacy) == ("exact", 3, "exact")
    assert final.result != 3
    with pytest.raises(InvalidInputError, match="does not noise every round"):
        simulate(build_script_analysis(build_star_script(), privacy={"epsilon": 1}), sites)


def test_libraries_state_and_files_work_across_rounds(sites, tmp_path):
    source = build_star_script(
        analyze="import io, pandas\nself.calls = getattr(self, 'calls', 0) + 1\n"
        "return pandas.read_csv(io.BytesIO(*data[0].values())) * self.calls",
        aggregate="import pandas\nreturn [pandas.concat(analysis_results), b'plot']",
        data_type="s3",
        query=None,
        simple_analysis=False,
        multiple_results=True,
        output_type=["str", "bytes"],
        filename=["../../table.txt", "results/plot.png"],
    )
    outcome = simulate(build_script_analysis(source), sites, out=tmp_path / "out")
    assert outcome.result[0]["data"] == [[2], [4], [6]]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "outcome.json",
        "plot.png",
        "report.html",
        "table.txt",
    ]


def test_loading_and_running_a_script_both_happen_in_the_sandbox(sites):
    with pytest.raises(InvalidInputError, match="PermissionError"):
        simulate(build_script_analysis(build_star_script(extra=f"open({str(sites[0])!r})")), sites)
    with pytest.raises(ScriptError, match="line 5 of the script: PermissionError"):
        simulate(build_script_analysis(build_star_script(analyze=f"open({str(sites[0])!r})")), sites)


def test_unavailable_sandbox_adds_a_warning(sites, monkeypatch):
    def raise_sandbox_error(self):
        raise SandboxError("no Landlock")

    monkeypatch.setattr(ProcessRunner, "check_available", raise_sandbox_error)
    assert "unsandboxed" in simulate(build_script_analysis(build_star_script()), sites).warnings[0]


def test_coding_declaration_cannot_change_reviewed_source(sites):
    source = "# coding: unicode_escape\n# \\x0araise SystemExit\n" + build_star_script()
    assert simulate(build_script_analysis(source), sites).result == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "builds no StarModel"),
        ("def (", "SyntaxError"),
        ("import absent_library", "line 1 of the script: ModuleNotFoundError"),
        (build_star_script(epsilon=1), "epsilon and sensitivity go together"),
    ],
)
def test_script_load_error_is_reported(sites, source, message):
    with pytest.raises(InvalidInputError, match=message):
        simulate(build_script_analysis(source), sites)
