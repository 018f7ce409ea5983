"""The `wardstar node join` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wardstar.document import load_document, validate_document
from wardstar.errors import InvalidInputError, WardstarError
from wardstar.filesystem import write_atomically
from wardstar.spec.analysis import NoiseBy
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
from wardstar_node.admin.enrolment import join_hub
from wardstar_node.config.node_config import NodeConfig, render_config_template
from wardstar_node.node import CONFIG_FILE

_NOISE_BY_PROMPT = """\
Who should add the noise that protects your patients?
  hub    The hub does. Results are more precise, but you trust the hub's operator with exact sums over all sites.
  sites  Every site adds a share. Your budget then holds against the hub too."""


def command(
    invitation: Annotated[str, Argument(help="The `wardstar://…` line from the hub's operator.")],
    noise_by: Annotated[NoiseBy | None, Option(help="Who adds the noise. Asked for if left out.")] = None,
    epsilon: Annotated[float | None, Option(help="The lifetime budget.", show_default="10")] = None,
    delta: Annotated[float | None, Option(help="The lifetime budget.", show_default="1e-6")] = None,
    proxy: Annotated[str | None, Option(help="An HTTP proxy for connections to the hub.")] = None,
    ca_file: Annotated[Path | None, Option(help="A private CA that signed the hub's certificate.")] = None,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Enrol this hospital with a hub, and write its configuration file unless there is one."""
    path = node_directory / CONFIG_FILE
    is_new = not path.exists()
    option_values = {
        "budget": {"epsilon": epsilon, "delta": delta},
        "network": {"proxy": proxy, "ca_file": ca_file and ca_file.resolve()},
    }
    if is_new:
        config = validate_document(NodeConfig, option_values | {"noise_by": noise_by or _prompt_noise_by()})
        write_atomically(path, [render_config_template(config.noise_by, config.budget, config.network).encode()])
    elif any((epsilon, delta, proxy, ca_file)) or noise_by not in (None, load_document(NodeConfig, path).noise_by):
        raise InvalidInputError(f"{path} exists; make the change there, and leave the options out")
    try:
        node = join_hub(node_directory, invitation, get_local_user())
    except WardstarError:
        if is_new:
            path.unlink()  # Remove the new file, so that the command can be rerun with corrected options.
        raise
    print_stdout(f"Joined {node.credentials.access.url} as {node.credentials.site}.")
    if node.ledger.is_unsettled:
        print_stdout(
            "This site has had a ledger before, so nothing runs until you settle this one; see `wardstar node budget`."
        )
    print_stdout(f"Next, name your datasets in {path}, then run `wardstar node doctor` and `wardstar node serve`.")


def _prompt_noise_by() -> str:
    if not sys.stdin.isatty():
        raise InvalidInputError(f"add `--noise-by hub` or `--noise-by sites`.\n{_NOISE_BY_PROMPT}")
    print_stdout(_NOISE_BY_PROMPT)
    while (answer := typer.prompt("hub or sites").strip().lower()) not in ("hub", "sites"):
        pass
    return str(answer)
