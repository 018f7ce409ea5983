"""The request context type and form parsing that the console's routes share."""

from wardstar.web.pages import RequestContext
from wardstar_node.config.node_config import parse_percent
from wardstar_node.console.sessions import StewardSession
from wardstar_node.node import Node

NodeRequestContext = RequestContext[Node, StewardSession]


def parse_percent_input(text: str) -> float:
    """Convert a form input that is labelled in percent to a fraction. The `%` sign is optional."""
    return parse_percent(f"{text.strip().removesuffix('%')}%")
