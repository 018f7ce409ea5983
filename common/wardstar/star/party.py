"""One party's hooks, state and checkpoints, in the process that runs the script's code."""

import inspect
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wardstar.document import validate_document
from wardstar.errors import InvalidInputError, ScriptError
from wardstar.serialization import wire
from wardstar.star.flame_api import AGGREGATOR, Flame, PartyContext
from wardstar.star.roles import StarAggregator, StarAnalyzer, StarNode
from wardstar.star.settings import ScriptSettings

_NON_CHECKPOINT_ATTRIBUTES = frozenset({"id", "role", "finished", "partner_node_ids", "flame"})


class CheckpointNotFoundError(ScriptError):
    """The checkpoint that `load_checkpoint` names does not exist at this party."""


class UnserializableResultError(ScriptError):
    """A hook returned a value that the wire format cannot encode."""


@dataclass(frozen=True)
class ScriptDefinition:
    """A script's analyzer and aggregator classes, their constructor arguments, and its settings."""

    analyzer: type[StarAnalyzer]
    aggregator: type[StarAggregator]
    analyzer_kwargs: dict[str, Any] | None
    aggregator_kwargs: dict[str, Any] | None
    settings: ScriptSettings

    def __post_init__(self) -> None:
        require_subclass(self.analyzer, StarAnalyzer)
        require_subclass(self.aggregator, StarAggregator)

    def create_party(self, context: PartyContext, storage: Path, data: Any = None, *, testing: bool = False) -> Party:
        """Instantiate the party that `context` identifies. If `testing` is set, logged errors do not fail the run."""
        return Party(self, context, storage, data, testing=testing)


def parse_settings(arguments: Mapping[str, Any]) -> ScriptSettings:
    """Validate and return the script settings among a model constructor's named `arguments`."""
    values = {name: arguments[name] for name in ScriptSettings.model_fields if name in arguments}
    if isinstance(values["filename"], list | tuple):
        values["filename"] = [str(name) for name in values["filename"]]
    elif values["filename"] is not None:
        values["filename"] = str(values["filename"])
    return validate_document(ScriptSettings, values)


def build_script(arguments: Mapping[str, Any]) -> ScriptDefinition:
    """Return the script that a model constructor's named `arguments` describe."""
    field_names = ("analyzer", "aggregator", "analyzer_kwargs", "aggregator_kwargs")
    return ScriptDefinition(settings=parse_settings(arguments), **{name: arguments[name] for name in field_names})


class Party:
    """A script's analyzer or aggregator instance, which the engine drives through encoded messages."""

    def __init__(
        self, script: ScriptDefinition, context: PartyContext, storage: Path, data: Any = None, *, testing: bool = False
    ) -> None:
        self._settings = script.settings
        self._data = data
        self._testing = testing
        self._flame = Flame(context, storage, data)
        self._checkpoint_directory = storage / "checkpoints"
        self._checkpoint_number = script.settings.load_checkpoint or 0
        if context.party == AGGREGATOR:
            self._node: Any = instantiate_node(script.aggregator, self._flame, script.aggregator_kwargs)
        else:
            self._node = instantiate_node(script.analyzer, self._flame, script.analyzer_kwargs)
        if self._checkpoint_number:
            self._load_checkpoint()

    def handle_message(self, message: bytes) -> bytes:
        """Call the method that `message` names with its payload, and return the encoded result.

        Raise ScriptError if the script logged an error or the result cannot be encoded.
        """
        method_name, payload = wire.decode(message)
        reply = getattr(self, method_name)(payload)
        while self._flame.logged_errors:
            error = self._flame.logged_errors.pop()
            if not self._testing:
                raise ScriptError(f"the script logged an error: {error}")
            print("Note: on a real federation, a log of type 'error' fails the analysis.", file=sys.stderr)
        try:
            return wire.dumps(reply)
        except InvalidInputError as error:
            raise UnserializableResultError(f"a hook's result cannot be used: {error}") from None

    def analyze(self, broadcast: bytes) -> Any:
        """Run the analyzer's `analysis_method` on the site's data and the encoded previous aggregate."""
        node = self._node
        node.latest_result = self._decode_broadcast(broadcast)
        result = node.analysis_method(self._data, node.latest_result)
        self._end_round()
        return result

    def resume(self, _: None) -> Any:
        """Return the aggregate stored in the loaded checkpoint, or None if no checkpoint was loaded."""
        return self._node.latest_result if self._checkpoint_number else None

    def aggregate(self, results: list[bytes]) -> Any:
        """Run the aggregator's `aggregation_method` on the sites' encoded results."""
        return self._node.aggregation_method([decode_writable(result) for result in results])

    def check_convergence(self, released: bytes) -> bool:
        """Pass the released aggregate to `has_converged`, end the round, and return whether it was the last."""
        node, result = self._node, decode_writable(released)
        arguments = [result, node.latest_result]
        if _takes_num_iterations(node.has_converged):
            arguments.append(node.num_iterations)
        node.delta_criteria = node.has_converged(*arguments)
        converged = self._settings.simple_analysis or (node.num_iterations > 0 and node.delta_criteria)
        node.latest_result = result
        self._end_round()
        return bool(converged or node.finished)

    def _decode_broadcast(self, broadcast: bytes) -> Any:
        return decode_writable(broadcast)

    def _end_round(self) -> None:
        self._node.num_iterations += 1
        if self._node.should_checkpoint():
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        included_names = self._settings.checkpoint_filter
        state = {
            name: value
            for name, value in vars(self._node).items()
            if name not in _NON_CHECKPOINT_ATTRIBUTES
            and not callable(value)
            and (included_names is None or name in included_names)
        }
        self._checkpoint_number += 1
        self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self._checkpoint_directory / "draft"
        temporary_path.write_bytes(pickle.dumps(state))
        temporary_path.replace(self._checkpoint_directory / str(self._checkpoint_number))

    def _load_checkpoint(self) -> None:
        path = self._checkpoint_directory / str(self._checkpoint_number)
        if not path.exists():
            raise CheckpointNotFoundError(
                f"there is no checkpoint {self._checkpoint_number} here; first run with `should_checkpoint` "
                "returning True in both the analyzer and the aggregator"
            )
        # Unpickling is safe here: this party wrote the file, and this process already runs user code.
        vars(self._node).update(pickle.loads(path.read_bytes()))


def require_subclass(value: object, base: type) -> None:
    """Raise ScriptError unless `value` is a subclass of `base`."""
    if not (isinstance(value, type) and issubclass(value, base)):
        raise ScriptError(f"pass a class that extends {base.__name__}, not {value!r}")


def instantiate_node[N: StarNode](node_class: type[N], flame: Flame, kwargs: dict[str, Any] | None) -> N:
    """Instantiate `node_class`. Raise ScriptError if its constructor did not call `super().__init__`."""
    node = node_class(flame=flame, **(kwargs or {}))
    if not hasattr(node, "num_iterations"):
        raise ScriptError(f"{node_class.__name__}.__init__ must call super().__init__(flame)")
    return node


def decode_writable(encoded: bytes) -> Any:
    """Decode `encoded` from a private writable buffer, because scripts modify arrays in place."""
    return wire.decode(bytearray(encoded))


def _takes_num_iterations(has_converged: Any) -> bool:
    """Return whether `has_converged` expects `num_iterations`, which FLAME up to 0.3.1 passed as a third argument."""
    parameters = inspect.signature(has_converged).parameters.values()
    third_parameter = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD][2:3]
    return any(
        parameter.name == "num_iterations" or parameter.default is parameter.empty for parameter in third_parameter
    )
