"""The sandbox entry module for scripts. It executes a script, and serves its hooks from the model's constructor."""

import builtins
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from wardstar.errors import ScriptError
from wardstar.sandbox.channel import Channel
from wardstar.serialization import wire
from wardstar.star import models
from wardstar.star.flame_api import PartyContext
from wardstar.star.party import ScriptDefinition
from wardstar.star.remote import FAILURE_PREFIX, SAFE_ERROR_MESSAGES, SUCCESS_PREFIX

_SCRIPT_FILENAME = "script.py"


def main(channel: Channel) -> None:
    """Receive a script, its party context and its data, then execute it and serve hook calls until exit."""
    source, context_fields, data = wire.decode(channel.receive())

    def serve_hooks(script: ScriptDefinition) -> NoReturn:
        try:
            storage = Path(os.environ.get("WARDSTAR_STORAGE", "."))
            party = script.create_party(PartyContext(*context_fields), storage, data) if context_fields else None
            reply = wire.dumps(script.settings.model_dump(mode="json"))
            while True:
                sys.stdout.flush()
                channel.send(SUCCESS_PREFIX + reply)
                message = channel.receive()
                assert party is not None
                reply = party.handle_message(message)
        except BaseException as error:
            _report_error_and_exit(channel, error)

    Path(_SCRIPT_FILENAME).write_text(source, encoding="utf-8")
    models.sandbox_handler = serve_hooks
    sys.modules["__main__"] = module = ModuleType("__main__")
    module.__file__, sys.argv = _SCRIPT_FILENAME, [_SCRIPT_FILENAME]
    try:
        # Compile the text that the steward reviewed: if read from the file, a coding declaration could change the code.
        exec(compile(source, _SCRIPT_FILENAME, "exec"), vars(module))
        raise ScriptError(
            "the script builds no StarModel, StarLocalDPModel or ProxyModel. If it has only a tester, "
            "run it with `python`, or replace the tester with the model"
        )
    except BaseException as error:
        _report_error_and_exit(channel, error)


def _report_error_and_exit(channel: Channel, error: BaseException) -> NoReturn:
    traceback.print_exception(error)
    sys.stdout.flush()
    line_numbers = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _SCRIPT_FILENAME
    ]
    type_names = (error_type.__name__ for error_type in type(error).__mro__)
    type_name = next(name for name in type_names if name in SAFE_ERROR_MESSAGES or hasattr(builtins, name))
    message = str(error) if isinstance(error, ScriptError) else f"{type(error).__name__}: {error}"
    line_number = line_numbers[-1] if line_numbers else None
    encodable_message = message[:2000].encode(errors="replace").decode()
    channel.send(FAILURE_PREFIX + wire.dumps([type_name, line_number, encodable_message]))
    os._exit(1)
