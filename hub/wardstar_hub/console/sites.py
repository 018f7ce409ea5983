"""Console pages for the sites and their published data dictionaries."""

from collections.abc import Iterable

from starlette.responses import Response

from wardstar.api.catalogue import CatalogueEntry, iter_catalogue_entries
from wardstar.api.schemas import SiteInfo
from wardstar.web.pages import PageRouter
from wardstar_hub.console.context import HubRequestContext
from wardstar_hub.roles import OPERATOR_ROLES, USER_ROLES

pages = PageRouter()


@pages.get("/sites", USER_ROLES)
def list_sites(context: HubRequestContext) -> Response:
    """Render the list of sites."""
    return context.render_template(
        "sites.html", sites=context.service.sites.list_sites(), may_invite=context.user.role in OPERATOR_ROLES
    )


@pages.get("/catalogue", USER_ROLES)
def show_catalogue(context: HubRequestContext) -> Response:
    """Render the published variables of every dataset."""
    sites_by_dataset = group_sites_by_dataset(context.service.sites.list_sites())
    datasets = [(name, sites, list_published_variables(name, sites)) for name, sites in sites_by_dataset.items()]
    return context.render_template("catalogue.html", datasets=datasets, codings=_group_sites_by_coding)


def group_sites_by_dataset(sites: list[SiteInfo]) -> dict[str, list[SiteInfo]]:
    """Return the sites that offer each dataset, ordered by dataset name."""
    names = sorted({name for site in sites for name in site.datasets})
    return {name: [site for site in sites if name in site.datasets] for name in names}


def list_published_variables(dataset: str, sites: Iterable[SiteInfo]) -> list[CatalogueEntry]:
    """Return a listing for each variable that any of `sites` has published for `dataset`."""
    dictionaries = {site.name: site.dictionaries[dataset] for site in sites if dataset in site.dictionaries}
    return list(iter_catalogue_entries(dictionaries))


def _group_sites_by_coding(listing: CatalogueEntry) -> dict[tuple[str, str], list[str]]:
    """Group the listing's sites by coding and meaning, so that identical descriptions share one table row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for site, description in listing.by_site.items():
        rows.setdefault((description.coding_summary, description.meaning or ""), []).append(site)
    return rows
