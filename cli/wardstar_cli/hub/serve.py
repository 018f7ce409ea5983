"""The `wardstar hub serve` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption
lazy from wardstar_cli.serving import configure_service
lazy from wardstar_hub.server import run_server
lazy from wardstar_hub.settings import HubSettings


def command(
    hub_directory: HubDirOption = DEFAULT_HUB_DIR,
    host: Annotated[str | None, Option(help="The interface to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="0 takes any free port.", show_default="8443")] = None,
    url: Annotated[str | None, Option(help="Where others reach the hub. The same for every replica.")] = None,
    certificate: Annotated[Path | None, Option(help="A PEM chain. Without one, the hub makes its own CA.")] = None,
    key: Annotated[Path | None, Option(help="The certificate's key.")] = None,
    behind_proxy: Annotated[
        bool | None, Option("--behind-proxy", help="Serve plain HTTP behind a proxy that terminates TLS.")
    ] = None,
    hold_seconds: Annotated[
        float | None,
        Option(help="How long a node's request waits. Keep it below a proxy's timeout.", show_default="20"),
    ] = None,
    log_format: Annotated[
        Literal["text", "json"] | None, Option(help="`json` writes one object per line.", show_default="text")
    ] = None,
    retention_days: Annotated[
        float | None, Option(help="Delete results this long after their end.", show_default="for ever")
    ] = None,
    sandbox_image: Annotated[str | None, Option(help="Run scripts' aggregators in this container image.")] = None,
    sandbox_seconds: Annotated[
        float | None, Option(help="An aggregator's timeout for each call.", show_default="600")
    ] = None,
    sandbox_memory_mib: Annotated[int | None, Option(help="An aggregator's memory.", show_default="4096")] = None,
    s3_bucket: Annotated[str | None, Option(help="Where replicas keep large files. Needs PostgreSQL.")] = None,
    s3_prefix: Annotated[str | None, Option(help="The hub's key prefix in the bucket.")] = None,
    s3_endpoint: Annotated[str | None, Option(help="The store's address.", show_default="AWS")] = None,
    s3_region: Annotated[str | None, Option(help="The bucket's region.")] = None,
    s3_ca_file: Annotated[Path | None, Option(help="The CA that signed the store's certificate.")] = None,
    peer_host: Annotated[str | None, Option(help="Where other replicas reach it.", show_default="127.0.0.1")] = None,
    peer_port: Annotated[int | None, Option(help="Its port for them.", show_default="any free port")] = None,
    lease_seconds: Annotated[
        float | None, Option(help="How long an unresponsive replica keeps its analyses.", show_default="15")
    ] = None,
) -> None:
    """Serve the API over TLS until stopped. SIGHUP renews the certificate.

    Each option is also a variable, such as `WARDSTAR_HUB_S3_BUCKET`. For PostgreSQL and replicas, set
    `WARDSTAR_HUB_DATABASE_URL` or `WARDSTAR_HUB_DATABASE_URL_FILE`.
    """
    flags = dict(locals())
    settings = HubSettings.read(dir=flags.pop("hub_directory"), **flags)
    configure_service(as_json=settings.log_format == "json")
    run_server(settings)
