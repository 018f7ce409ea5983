import threading
from itertools import count

import numpy as np
import pandas as pd
import pytest

from support.federation import ProcessFederation
from support.requirements import REPOSITORY_ROOT
from wardstar_node.datasets import dictionaries
from wardstar_node.governance import policy

SITES = ("berlin", "lyon")


class AutoApprovingFederation(ProcessFederation):
    """Two nodes that approve every request. They serve the example sites, plus the columns of the documented study."""

    def __enter__(self):
        super().__enter__()
        self._name_counter, self._stop_event = count(), threading.Event()
        rng = np.random.default_rng(1)
        for site in SITES:
            rows = pd.read_csv(REPOSITORY_ROOT / f"examples/sites/{site}.csv")
            treated, died = rng.integers(2, size=(2, len(rows)))
            rows = rows.assign(treated=treated, died=died, years=rng.uniform(0, 10, len(rows)))
            rows.to_csv(self.directory / f"{site}.csv", index=False)
            self.add_node(site, {"noise_by": "hub", "budget": {"epsilon": 100}} | self.build_dataset_config(site))
        self.wait_until_online()
        self._approval_thread = threading.Thread(target=self._approve_all_requests, daemon=True)
        self._approval_thread.start()
        return self

    def __exit__(self, *error):
        self._stop_event.set()
        self._approval_thread.join()
        super().__exit__(*error)

    def build_dataset_config(self, site):
        return {"datasets": {"patients": {"files": str(self.directory / f"{site}.csv"), "patient": "id"}}}

    def generate_site_name(self):
        return f"hospital-{next(self._name_counter)}"

    def publish_dictionary(self, dictionary):
        for site in SITES:
            path = dictionaries.get_dictionary_path(self.open_node(site), "patients")
            path.parent.mkdir(exist_ok=True)
            path.write_text(dictionary)
        self.wait_until(
            lambda: sum(bool(site_info.dictionaries) for site_info in self.client.sites()) == len(SITES), "both"
        )

    def _approve_all_requests(self):
        nodes = [self.open_node(site) for site in SITES]
        while not self._stop_event.wait(0.1):
            for node in nodes:
                for request in node.request_repository.list_awaiting_decision():
                    if not request.participant:  # A study's approval covers its analyses.
                        policy.approve_request(node, request.id, "steward")


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    with AutoApprovingFederation(tmp_path_factory.mktemp("hospitals")) as federation:
        yield federation
