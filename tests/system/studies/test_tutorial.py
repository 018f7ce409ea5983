import json
import re
import shlex
import subprocess
import sys

from support import requirements
from support.federation import run_cli

PAGE = (requirements.REPOSITORY_ROOT / "docs/tutorial.md").read_text()


def test_tutorial_recovers_the_effect_in_simulation_and_on_nodes(federation, tmp_path):
    (tmp_path / "examples").symlink_to(requirements.REPOSITORY_ROOT / "examples")
    blocks = re.findall("```sh\n(.*?)```", PAGE, re.DOTALL)
    (generate_arguments, plan_arguments, simulate_arguments), (_, run_arguments) = (
        [shlex.split(line)[1:] for line in block.splitlines()] for block in blocks
    )

    def check_results():
        analyses = json.loads((tmp_path / "results/outcome.json").read_text())["analyses"]
        crude, effect = (analyses[name]["result"]["coefficients"]["ace[1]"]["estimate"] for name in ("crude", "effect"))
        assert abs(crude) < 0.2 < -effect < 0.55
        assert (tmp_path / "results/report.html").read_text().count("<svg") >= 6
        (tmp_path / "results/effect/coefficients.csv").unlink()

    subprocess.run([sys.executable, *generate_arguments], cwd=tmp_path, check=True)
    share = re.search(r"which is ([\d.]+)% of a lifetime", run_cli(*plan_arguments, cwd=tmp_path).stdout)[1]
    assert f"takes {float(share):.0f}% of" in PAGE
    run_cli(*simulate_arguments, cwd=tmp_path)
    check_results()

    for directory in (tmp_path / "hospitals").iterdir():
        dataset = {"files": str(directory), "patient": "id"}
        federation.add_node(directory.name, {"noise_by": "hub", "datasets": {"patients": dataset}})
    federation.wait_until_online()
    command = [sys.executable, "-m", "wardstar_cli", *run_arguments]
    with subprocess.Popen(command, cwd=tmp_path, env={"WARDSTAR_KEY": federation.key}) as process:
        federation.wait_until(federation.client.studies, "the study")
        federation.approve_request(federation.client.studies()[0].id)
    assert process.returncode == 0
    check_results()
