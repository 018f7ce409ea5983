import pytest

from support.federation import ProcessFederation

ROWS_BY_SITE = {"berlin": [(f"b{n}", 20 + n) for n in range(20)], "lyon": [(f"l{n}", 60 + n) for n in range(30)]}


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    """A module-scoped federation of Berlin (ages 20 to 39) and Lyon (ages 60 to 89)."""
    with ProcessFederation(tmp_path_factory.mktemp("pair")) as federation:
        for site, rows in ROWS_BY_SITE.items():
            federation.add_site(site, rows, allow_exact=True)
        federation.wait_until_online()
        yield federation
