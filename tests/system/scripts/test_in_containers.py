import os

import pytest

from support import requirements
from support.federation import ProcessFederation, build_script_analysis
from support.scripts import build_star_script
from wardstar import simulate

pytestmark = pytest.mark.docker

STATEFUL_SCRIPT = build_star_script(
    analyze="import os\nassert os.path.exists('/.dockerenv')\nself.calls = getattr(self, 'calls', 0) + 1\n"
    "return self.calls * data[0]['Patient?_summary=count']['total']",
    aggregate="import os\nassert os.path.exists('/.dockerenv')\nreturn sum(analysis_results)",
    simple_analysis=False,
)


@pytest.fixture
def image():
    return os.environ.get("WARDSTAR_TEST_IMAGE") or requirements.skip_or_fail("WARDSTAR_TEST_IMAGE names no image")


def test_simulation_runs_scripts_in_containers(image):
    sites = sorted(requirements.REPOSITORY_ROOT.glob("examples/sites/*.csv"))
    assert simulate(build_script_analysis(STATEFUL_SCRIPT), sites, image=image).result == 1800


def test_federation_runs_scripts_in_containers(image, tmp_path):
    class ContainerFederation(ProcessFederation):
        def start_hub(self, *options):
            super().start_hub(*options, "--sandbox-image", image)

    with ContainerFederation(tmp_path) as federation:
        for site in ("berlin", "lyon"):
            sandbox = {"runner": "container", "image": image}
            federation.add_site(site, [(n, 50) for n in range(10)], allow_exact=True, sandbox=sandbox)
        federation.wait_until_online()
        outcome = federation.run(build_script_analysis(STATEFUL_SCRIPT))
    assert (outcome.error, outcome.result) == (None, 40)
