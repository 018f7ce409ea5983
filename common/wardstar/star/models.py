"""FLAME's model classes, whose constructors run a script on a real federation."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from wardstar.errors import ScriptError
from wardstar.star.party import ScriptDefinition, build_script
from wardstar.star.roles import StarAggregator, StarAnalyzer
from wardstar.star.settings import DEFAULT_MAX_ROUNDS
lazy from wardstar.star.launch import launch_script
lazy from wardstar.star.tester import run_locally

sandbox_handler: Callable[[ScriptDefinition], NoReturn] | None = None
"""Set only inside the sandbox, where a model's constructor passes its script to this function."""


class StarModel:
    """An exact analysis. The constructor runs it on the hub that you are logged in to, and sets `result`."""

    result: Any

    def __init__(
        self,
        analyzer: type[StarAnalyzer],
        aggregator: type[StarAggregator],
        data_type: str,
        query: str | list[str] | None = None,
        simple_analysis: bool = True,
        output_type: str | list[str] = "str",
        multiple_results: bool = False,
        filename: str | list[str] | None = None,
        stream_log_level: int = 20,
        analyzer_kwargs: dict[str, Any] | None = None,
        aggregator_kwargs: dict[str, Any] | None = None,
        load_checkpoint: int | None = None,
        checkpoint_filter: list[str] | None = None,
        test_mode: bool = False,
        test_kwargs: dict[str, Any] | None = None,
        *,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> None:
        self._run_script(build_script(locals()), test_mode, test_kwargs or {})

    def _run_script(self, script: ScriptDefinition, test_mode: bool, test_kwargs: dict[str, Any]) -> None:
        if test_mode:
            if not {"data", "data_splits"} & test_kwargs.keys():
                raise ScriptError("test_mode needs test_kwargs={'data_splits': [...]}; or use StarModelTester")
            splits = test_kwargs["data_splits"] if "data_splits" in test_kwargs else [test_kwargs["data"]]
            self.result = run_locally(script, splits, test_kwargs.get("local_storage_dir"))
        elif sandbox_handler:
            sandbox_handler(script)
        else:
            path = getattr(sys.modules["__main__"], "__file__", None)
            if path is None:
                raise ScriptError("stewards approve a script as one file; save it, and run that file")
            self.result = launch_script(Path(path), script.settings)


class StarLocalDPModel(StarModel):
    """A model that adds Laplace noise to every round's aggregate, at a cost of `epsilon` per round."""

    def __init__(
        self,
        analyzer: type[StarAnalyzer],
        aggregator: type[StarAggregator],
        data_type: str,
        query: str | list[str] | None = None,
        simple_analysis: bool = True,
        output_type: str | list[str] = "str",
        multiple_results: bool = False,
        filename: str | list[str] | None = None,
        stream_log_level: int = 20,
        analyzer_kwargs: dict[str, Any] | None = None,
        aggregator_kwargs: dict[str, Any] | None = None,
        load_checkpoint: int | None = None,
        checkpoint_filter: list[str] | None = None,
        epsilon: float | None = None,
        sensitivity: float | None = None,
        test_mode: bool = False,
        test_kwargs: dict[str, Any] | None = None,
        *,
        noise: str = "every_round",
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> None:
        self._run_script(build_script(locals()), test_mode, test_kwargs or {})
