"""A sandbox entry module that executes the Python source that it receives, to test a sandbox from inside."""

import json
from typing import Any

from wardstar.sandbox.channel import Channel


def main(channel: Channel) -> None:
    """Execute each message in a shared namespace, and reply with its `result` variable or its error as JSON."""
    namespace: dict[str, Any] = {"channel": channel}
    while True:
        source = channel.receive()
        try:
            exec(source, namespace)
            reply = {"result": namespace.pop("result", None)}
        except Exception as error:
            reply = {"error": type(error).__name__, "message": str(error)}
        channel.send(json.dumps(reply).encode())
