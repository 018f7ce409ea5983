"""The `wardstar sites` command."""

from collections.abc import Iterator
from itertools import chain

from wardstar.api.catalogue import CatalogueEntry, Dictionary, iter_catalogue_entries
from wardstar.api.schemas import SiteInfo
from wardstar.client.hub_client import Client
from wardstar_cli.display import print_json, print_stdout, print_table
from wardstar_cli.options import JsonOption


def command(as_json: JsonOption = False) -> None:
    """List the hub's sites, what each offers, and the variables that they publish."""
    with Client() as client:
        sites = client.sites()
    if as_json:
        print_json(sites)
    else:
        print_table(
            ("SITE", "STATE", "DATASETS", "NOISE BY", "EXACT"), map(_build_site_row, sites), "No site has joined yet."
        )
        for dataset in sorted({dataset for site in sites for dataset in site.dictionaries}):
            _print_variables(
                dataset, {site.name: site.dictionaries[dataset] for site in sites if dataset in site.dictionaries}
            )


def _print_variables(dataset: str, dictionaries: dict[str, Dictionary]) -> None:
    variable_listings = list(iter_catalogue_entries(dictionaries))
    print_stdout(f"\nVariables of {dataset}, as published by {', '.join(dictionaries)}:")
    print_table(
        ("VARIABLE", "CODING", "SITES", "MEANING"),
        chain.from_iterable(map(_build_coding_rows, variable_listings)),
        "none",
    )
    for listing in variable_listings:
        if missing_sites := [site for site in dictionaries if site not in listing.by_site]:
            print_stdout(f"Note: `{listing.name}` is not published by {', '.join(missing_sites)}.")
        if disagreements := listing.disagreements:
            print_stdout(f"Warning: the codings of `{listing.name}` disagree: {'; '.join(disagreements)}.")
    if tables := sorted({name for dictionary in dictionaries.values() for name in dictionary.tables}):
        print_stdout("")
        print_table(
            ("EVENT TABLE", "COLUMNS", "SITES"),
            (row for name in tables for row in _build_event_table_rows(name, dictionaries)),
        )


def _build_event_table_rows(table: str, dictionaries: dict[str, Dictionary]) -> Iterator[tuple[str, ...]]:
    sites_by_columns: dict[tuple[str, ...], list[str]] = {}
    for site, dictionary in dictionaries.items():
        if table in dictionary.tables:
            sites_by_columns.setdefault(dictionary.tables[table], []).append(site)
    return ((table, ", ".join(columns), ", ".join(sites)) for columns, sites in sites_by_columns.items())


def _build_coding_rows(listing: CatalogueEntry) -> Iterator[tuple[str, ...]]:
    """Return one row per distinct coding and meaning of a variable, with the sites that publish it."""
    sites_by_coding: dict[tuple[str, str], list[str]] = {}
    for site, description in listing.by_site.items():
        sites_by_coding.setdefault((description.coding_summary, description.meaning or ""), []).append(site)
    return ((listing.name, coding, ", ".join(sites), meaning) for (coding, meaning), sites in sites_by_coding.items())


def _build_site_row(site: SiteInfo) -> tuple[str, ...]:
    datasets = ", ".join(f"{name} ({kind})" for name, kind in site.datasets.items())
    exact = "allowed" if site.allows_exact else "no"
    return site.name, "online" if site.online else "offline", datasets or "none", site.noise_by or "", exact
