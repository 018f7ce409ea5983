import sqlite3
from contextlib import closing

import pytest

from support.federation import build_totals_analysis
from wardstar_hub.store.database import SQLITE_FILE


@pytest.mark.parametrize("width", [1, 40_000], ids=["in-rows", "in-files"])
def test_a_long_method_resumes_from_its_checkpoint_and_sites_keep_their_memory(federation, width):
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(id, 10) for id in range(5)], allow_exact=True)
    federation.wait_until_online()
    analysis = build_totals_analysis(
        privacy="exact", call="running", rounds=16, pause=0.15, checkpoints=True, width=width
    )
    id = federation.client.submit(analysis).id
    federation.approve_request(id)
    federation.wait_until(lambda: federation.client.status(id).rounds >= 6, "six rounds")
    assert federation.client.status(id).progress.endswith(" of 16")
    federation.kill("hub")
    with closing(sqlite3.connect(federation.directory / "hub" / SQLITE_FILE)) as database:
        assert 1 <= database.execute("SELECT count(*) FROM journal").fetchone()[0] <= 3
    assert len(list(federation.directory.glob("berlin/*/*/*-memory"))) <= 3
    federation.restart("berlin")
    federation.restart("hub")
    outcome = federation.client.wait(id)
    assert outcome.result["totals"] == [sum(100 + 10 * shift for shift in range(n)) for n in range(1, 17)]
    assert outcome.rounds == 16
