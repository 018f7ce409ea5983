"""The `wardstar study list` command."""

from textwrap import shorten

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_json, print_table
from wardstar_cli.options import JsonOption


def command(as_json: JsonOption = False) -> None:
    """List your studies, with each site's status."""
    with Client() as client:
        studies = client.studies()
    if as_json:
        print_json(studies)
        return
    rows = (
        (
            study.id,
            study.status,
            study.terms.expires,
            shorten(study.terms.purpose, 60, placeholder="…"),
            "\n".join(f"{site.name}: {site.detail}" for site in study.sites),
        )
        for study in studies
    )
    print_table(("ID", "STATUS", "LAST DAY", "PURPOSE", "SITES"), rows, "No study yet.")
