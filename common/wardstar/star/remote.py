"""The engine's interface to a script's analyzer or aggregator, in a sandbox or in this process."""

import builtins
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from wardstar.document import validate_document
from wardstar.errors import InvalidInputError, SandboxError, ScriptError
from wardstar.sandbox.handle import Runner, Sandbox
from wardstar.serialization import wire
from wardstar.star.flame_api import PartyContext
from wardstar.star.party import CheckpointNotFoundError, UnserializableResultError
from wardstar.star.settings import ScriptSettings

SUCCESS_PREFIX, FAILURE_PREFIX = b"succeed:", b"failure:"
SAFE_ERROR_MESSAGES = {
    CheckpointNotFoundError.__name__: (
        "the checkpoint to load is not there; first run with `should_checkpoint` returning True"
    ),
    UnserializableResultError.__name__: (
        "a hook returned what cannot be sent; use numbers, text, containers, arrays or frames"
    ),
}
"""Fixed messages for Wardstar's error types, which are shown where the sandbox's own message must be redacted."""

WORKER_MODULE = "wardstar.star.sandbox_worker"


class RemoteParty:
    """A stub that invokes a `Party`'s methods by passing encoded messages to `call`."""

    def __init__(self, call: Callable[[bytes], wire.Buffer]) -> None:
        self._call = call

    def analyze(self, broadcast: wire.Buffer) -> wire.Buffer:
        """Run the analyzer on the encoded previous aggregate, and return its encoded result."""
        return self._invoke_method("analyze", broadcast)

    def resume(self) -> Any:
        """Return the aggregate stored in the loaded checkpoint, or None if no checkpoint was loaded."""
        return wire.decode(self._invoke_method("resume", None))

    def aggregate(self, results: list[bytearray]) -> Any:
        """Run the aggregator on the sites' encoded results, and return the decoded aggregate."""
        return wire.decode(self._invoke_method("aggregate", results))

    def has_converged(self, released: Any) -> bool:
        """End the aggregator's round with the `released` aggregate, and return whether the analysis is finished."""
        return wire.decode(self._invoke_method("check_convergence", wire.dumps(released))) is True

    def _invoke_method(self, method_name: str, payload: Any) -> wire.Buffer:
        return self._call(wire.dumps([method_name, payload]))


def read_settings(source: str, runner: Runner) -> ScriptSettings:
    """Return the settings that the script `source` passes to its model.

    This executes the script, so it runs in a sandbox from `runner`. Raise InvalidInputError if the script fails to
    load.
    """
    with runner.start(WORKER_MODULE) as sandbox:
        try:
            reply = _call_sandbox(sandbox, wire.dumps([source, None, None]), redact_errors=False)
        except (ScriptError, SandboxError) as error:
            raise InvalidInputError.for_field("params.script", str(error)) from None
    return validate_document(ScriptSettings, wire.decode(reply), within="params.script")


def initialize_script(
    sandbox: Sandbox, source: str, context: PartyContext, data: Any = None, *, redact_errors: bool = False
) -> RemoteParty:
    """Load the script `source` in `sandbox` as the party that `context` identifies, and return its stub.

    If `redact_errors` is set, errors omit the script's message, which could quote a site's result.
    """
    _call_sandbox(sandbox, wire.dumps([source, astuple(context), data]), redact_errors)
    return RemoteParty(lambda message: _call_sandbox(sandbox, message, redact_errors))


def _call_sandbox(sandbox: Sandbox, message: bytes, redact_errors: bool) -> wire.Buffer:
    reply = memoryview(sandbox.call(message))
    prefix, body = reply[: len(SUCCESS_PREFIX)], reply[len(SUCCESS_PREFIX) :]
    if prefix == SUCCESS_PREFIX:
        return body
    type_name, line_number, text = wire.decode(body)
    location = f"line {line_number % 1_000_000} of the script" if isinstance(line_number, int) else "the script"
    if not redact_errors:
        raise ScriptError(f"{location}: {text}" if line_number else str(text))
    if str(type_name) in SAFE_ERROR_MESSAGES:
        raise ScriptError(f"in the aggregator, {SAFE_ERROR_MESSAGES[type_name]}")
    type_name = type_name if hasattr(builtins, str(type_name)) else "Exception"
    raise ScriptError(
        f"{location} raised {type_name} in the aggregator. The message could hold patient data and is not kept; "
        "use `wardstar simulate` to see it"
    )
