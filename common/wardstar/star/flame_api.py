"""The platform API that a script reaches as `self.flame`."""

import pickle
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from wardstar.errors import ScriptError

AGGREGATOR = "the hub"
"""The aggregator's party name, which is not a valid site name."""


@dataclass(frozen=True)
class PartyContext:
    """The identity of one party in an analysis, together with the analysis's sites and number of proxies."""

    analysis_id: str
    party: str
    sites: Sequence[str]
    proxy_count: int = 0


def list_proxy_names(proxy_count: int) -> list[str]:
    """Return the party names of `proxy_count` proxies."""
    return [f"proxy {index}" for index in range(proxy_count)]


def get_node_id(party: str) -> str:
    """Return the deterministic UUID by which scripts identify `party`."""
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, party))


class Flame:
    """The subset of FLAME's SDK that Wardstar offers to one party of a script."""

    def __init__(self, context: PartyContext, storage: Path, data: Any = None) -> None:
        self.logged_errors: list[str] = []
        self._context = context
        self._intermediate_directory = storage / "intermediate"
        self._data = data
        self._save_counter = count(1)
        self._progress = 0

    def flame_log(
        self,
        msg: Any,
        sep: str = "",
        end: str = "",
        log_type: str = "info",
        append: bool = False,
        halt_submission: bool = False,
    ) -> None:
        """Print `msg` to this party's local log. A site's log never reaches the hub.

        On a real federation, `log_type="error"` fails the analysis when the current hook returns.
        """
        text = sep.join(map(str, msg)) if isinstance(msg, list | tuple) else str(msg)
        print(text + end, flush=True)
        if log_type == "error":
            self.logged_errors.append(text)

    def get_id(self) -> str:
        """Return this party's node id."""
        return get_node_id(self._context.party)

    def get_role(self) -> str:
        """Return "aggregator", "proxy", or "default" for an analyzer."""
        party = self._context.party
        return "aggregator" if party == AGGREGATOR else "default" if party in self._context.sites else "proxy"

    def get_aggregator_id(self) -> str:
        """Return the aggregator's node id."""
        return get_node_id(AGGREGATOR)

    def get_participant_ids(self) -> list[str]:
        """Return the node ids of all other parties."""
        parties = (*self._context.sites, *list_proxy_names(self._context.proxy_count), AGGREGATOR)
        return [get_node_id(party) for party in parties if party != self._context.party]

    def get_analysis_id(self) -> str:
        """Return the id of the running analysis."""
        return self._context.analysis_id

    def set_progress(self, progress: float) -> None:
        """Store `progress` as an integer at this party. It is not reported to the hub."""
        self._progress = int(progress)

    def get_progress(self) -> int:
        """Return the last value given to `set_progress`, or 0."""
        return self._progress

    def get_fhir_data(self, fhir_queries: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Return the prefetched results of `fhir_queries` (default: all), as one dict per source.

        Raise ScriptError for a query that was not fetched.
        """
        return self._select_data(fhir_queries)

    def get_s3_data(self, s3_keys: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Return the prefetched objects named by `s3_keys` (default: all), as one dict per source.

        Raise ScriptError for a key that was not fetched.
        """
        return self._select_data(s3_keys)

    def save_intermediate_data(
        self, data: Any, location: str, remote_node_ids: list[str] | None = None, tag: str | None = None
    ) -> dict[str, str]:
        """Pickle `data` to this party's storage, and return a dict with its `id`. `location` must be "local"."""
        _require_local(location)
        # Ids are deterministic, so a replayed round overwrites its earlier file instead of adding a duplicate.
        saved_id = f"{self._context.analysis_id}-{next(self._save_counter):06}"
        self._intermediate_directory.mkdir(parents=True, exist_ok=True)
        (self._intermediate_directory / f"{saved_id}={quote(tag or '', safe='')}").write_bytes(pickle.dumps(data))
        return {"status": "success", "id": saved_id, "url": saved_id}

    def get_intermediate_data(
        self, location: str, id: str | None = None, tag: str | None = None, tag_option: str = "all"
    ) -> Any:
        """Return the value saved under `id`, or else a list of the values saved with `tag`, oldest first.

        `tag_option` of "first" or "last" limits the list to one value. Raise ScriptError if `id` is unknown.
        """
        _require_local(location)
        matches = [path for path, saved_id, saved_tag in self._list_saved_files() if id == saved_id or tag == saved_tag]
        if id is not None:
            if not matches:
                raise ScriptError(f"nothing was saved under the id {id!r}")
            return pickle.loads(matches[0].read_bytes())
        selected = {"first": matches[:1], "last": matches[-1:]}.get(tag_option, matches)
        return [pickle.loads(path.read_bytes()) for path in selected]

    def get_local_tags(self, filter: str | None = None) -> list[str]:
        """Return the sorted tags of this party's saved values that contain the substring `filter`."""
        return sorted({tag for _, _, tag in self._list_saved_files() if tag and (filter or "") in tag})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"self.flame.{name} is not available in Wardstar: values travel only as the hooks' results, "
            "so that stewards know what leaves"
        )

    def _select_data(self, requested_keys: Iterable[str] | None) -> list[dict[str, Any]]:
        sources: list[dict[str, Any]] = self._data or []
        keys = list(requested_keys or ())
        if unknown_keys := [key for key in keys if not any(key in source for source in sources)]:
            raise ScriptError(
                f"{unknown_keys[0]!r} was not fetched; add it to the model's `query`, for stewards to see"
            )
        return [{key: value for key, value in source.items() if key in keys or not keys} for source in sources]

    def _list_saved_files(self) -> list[tuple[Path, str, str]]:
        paths = sorted(self._intermediate_directory.glob("*=*"), key=lambda path: (path.stat().st_mtime_ns, path.name))
        return [(path, path.name.split("=")[0], unquote(path.name.split("=")[1])) for path in paths]


def _require_local(location: str) -> None:
    if location != "local":
        raise ScriptError("intermediate data cannot leave its party; use location='local', or return the value")
