"""Operator setup for the compose stack: invite the sites and log the researcher in."""

import sys
from pathlib import Path

from wardstar.client.hub_client import Client, is_logged_in
from wardstar.filesystem import write_atomically
from wardstar_cli.hub.local import open_accounts


def enrol_sites(sites: list[str]) -> None:
    """Write an invitation for each of `sites` that has not joined, and log the researcher in if necessary."""
    accounts = open_accounts(Path("/state"))
    for site in sorted(set(sites) - accounts.get_site_profiles().keys()):
        invitation = accounts.issue_token("compose", site, "invitation", days=1)
        write_atomically(Path("/outbox", site, "key"), [invitation.key.encode()])
        print(f"Invited {site}.")
    if not is_logged_in():
        with Client(accounts.issue_token("compose", "researcher", "researcher", days=365).key) as client:
            client.login()


if __name__ == "__main__":
    enrol_sites(sys.argv[1:])
