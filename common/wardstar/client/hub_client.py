"""The Python client of the hub's REST API, for researchers, auditors and operators."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from wardstar.api.connection import HubCredentials
from wardstar.api.schemas import AnalysisStatus, Caller, MethodInfo, SiteInfo, StudyStatus
from wardstar.audit import Entry
from wardstar.document import Section, load_document, validate_document
from wardstar.engine.uploads import replace_files_with_digests
from wardstar.errors import AnalysisFailedError, HubError
from wardstar.filesystem import write_atomically
from wardstar.outcome import Outcome
from wardstar.paths import get_home_directory
from wardstar.retry import call_with_retry
from wardstar.spec.analysis import Study
from wardstar.spec.loading import AnalysisLike, read_analysis
lazy from wardstar.report.saving import save_outcome

RECONNECT_TIMEOUT_SECONDS = 120
_RETRY_DELAYS_SECONDS = (0.2, 1.0)


class Client:
    """An authenticated connection to a hub.

    It uses `key` if given, else WARDSTAR_KEY, else the key that `wardstar login` saved. `ca_file` names an additional
    CA certificate to trust. Requests raise HubError if the hub is unreachable or returns an error.
    """

    def __init__(self, key: str | None = None, *, ca_file: str | Path | None = None) -> None:
        if key := key or os.environ.get("WARDSTAR_KEY"):
            self._credentials = HubCredentials.from_key(key, ca_file=Path(ca_file) if ca_file else None)
        elif _get_login_path().exists():
            saved = json.loads(_get_login_path().read_bytes())
            self._credentials, ca_file = HubCredentials(**saved["access"]), ca_file or saved["ca_file"]
        else:
            raise HubError("you are not logged in; run `wardstar login KEY` with the key from the hub's operator")
        self._ca_file = Path(ca_file).resolve() if ca_file else None
        self._http = self._credentials.connect(ca_file=self._ca_file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def login(self) -> Caller:
        """Verify the key with the hub, save it for later clients and commands, and return its holder."""
        caller = Caller(**self._get_json("/v1/me"))
        saved = {"access": asdict(self._credentials), "ca_file": self._ca_file}
        write_atomically(_get_login_path(), [json.dumps(saved, default=str).encode()])
        return caller

    def run(self, analysis: AnalysisLike, *, out: str | Path | None = None) -> Outcome:
        """Submit `analysis`, wait for approval and completion, and return the outcome.

        Save its files under `out` if given. Raise AnalysisFailedError unless it completed.
        """
        outcome = self.wait(self.submit(analysis).id)
        if outcome.status != "completed":
            raise AnalysisFailedError(outcome.error)
        if out is not None:
            self.save(outcome, out)
        return outcome

    def submit(self, analysis: AnalysisLike, *, idempotency_key: str | None = None) -> AnalysisStatus:
        """Upload the files that `analysis` references, submit it, and return its status without waiting.

        Repeating an `idempotency_key` returns the analysis that the first submission created.
        """
        spec, files = replace_files_with_digests(read_analysis(analysis), analysis)
        self.upload(files)
        return AnalysisStatus(**self._post_json("/v1/analyses", spec, idempotency_key))

    def upload(self, files: Mapping[str, Path]) -> None:
        """Upload `files`, a mapping from content reference to local path."""
        for reference, path in files.items():
            with path.open("rb") as content:
                self._http.put(_build_api_path("uploads", reference), content=content)

    def status(self, analysis_id: str) -> AnalysisStatus:
        """Return the current status of an analysis."""
        return AnalysisStatus(**self._get_json(_build_api_path("analyses", analysis_id)))

    def analyses(self, limit: int = 50, offset: int = 0) -> list[AnalysisStatus]:
        """Return up to `limit` analyses, newest first, after skipping `offset`."""
        return [AnalysisStatus(**item) for item in self._get_json("/v1/analyses", limit=limit, offset=offset)]

    def watch(self, analysis_id: str) -> Iterator[AnalysisStatus]:
        """Yield each status change of an analysis until it ends.

        Reconnect if the hub restarts. Raise HubError after RECONNECT_TIMEOUT_SECONDS without any event.
        """
        last_event_time = time.monotonic()
        while True:
            try:
                with self._http.stream("GET", _build_api_path("analyses", analysis_id, "events")) as events:
                    for line in events.iter_lines():
                        last_event_time = time.monotonic()
                        if line.startswith("data:"):
                            yield (status := AnalysisStatus.model_validate_json(line.removeprefix("data:")))
                            if not status.is_open:
                                return
            except (HubError, httpx.HTTPError) as error:
                if isinstance(error, HubError) and error.is_permanent:
                    raise
                if time.monotonic() - last_event_time > RECONNECT_TIMEOUT_SECONDS:
                    raise HubError(
                        f"lost the hub connection; `wardstar result {analysis_id}` fetches the result"
                    ) from error
            time.sleep(0.5)

    def wait(self, analysis_id: str) -> Outcome:
        """Block until an analysis ends, and return its outcome whatever its status."""
        for _ in self.watch(analysis_id):
            pass
        return self.result(analysis_id)

    def result(self, analysis_id: str) -> Outcome:
        """Return the current outcome of an analysis without waiting."""
        return Outcome(**self._get_json(_build_api_path("analyses", analysis_id, "result")))

    def file(self, analysis_id: str, name: str) -> bytes:
        """Download the result file `name` of an analysis."""
        return self._http.get(_build_api_path("analyses", analysis_id, "files", name)).content

    def save(self, outcome: Outcome, folder: str | Path) -> None:
        """Write `outcome`, its files and its report to the directory `folder`."""
        save_outcome(outcome, Path(folder), lambda name: self.file(outcome.id or "", name))

    def cancel(self, analysis_id: str) -> AnalysisStatus:
        """Cancel an analysis and return its status."""
        return AnalysisStatus(**self._post_json(_build_api_path("analyses", analysis_id, "cancel")))

    def open_study(self, study: Mapping[str, Any] | str | Path) -> StudyStatus:
        """Create a study from a mapping or a file, and return its status."""
        specification = (
            validate_document(Study, study) if isinstance(study, Mapping) else load_document(Study, Path(study))
        )
        return StudyStatus(**self._post_json("/v1/studies", specification))

    def studies(self) -> list[StudyStatus]:
        """Return the studies that the caller may see."""
        return [StudyStatus(**item) for item in self._get_json("/v1/studies")]

    def close_study(self, study_id: str) -> StudyStatus:
        """Close a study and return its status."""
        return StudyStatus(**self._post_json(_build_api_path("studies", study_id, "close")))

    def sites(self) -> list[SiteInfo]:
        """Return the enrolled sites and their datasets."""
        return [SiteInfo(**item) for item in self._get_json("/v1/sites")]

    def methods(self) -> list[MethodInfo]:
        """Return the methods that are installed at the hub."""
        return [MethodInfo(**item) for item in self._get_json("/v1/methods")]

    def audit(self) -> Iterator[Entry]:
        """Yield every entry of the hub's audit log in order, fetching one page at a time."""
        after = 0
        while page := [Entry(**item) for item in self._get_json("/v1/audit", after=after)]:
            yield from page
            after = page[-1].number

    def _get_json(self, path: str, **query: int) -> Any:
        return self._http.get(path, params=query).json()

    def _post_json(self, path: str, body: Section | None = None, idempotency_key: str | None = None) -> Any:
        """POST `body` and return the JSON response, retrying after a connection error, a 502 or a 504.

        All attempts share one idempotency key, so a retry creates no duplicate.
        """
        headers = {"idempotency-key": idempotency_key or secrets.token_hex(16)}
        send = partial(self._http.post, path, json=body.model_dump(mode="json") if body else None, headers=headers)
        return call_with_retry(send, _RETRY_DELAYS_SECONDS, _is_connection_error).json()


def is_logged_in() -> bool:
    """Return whether WARDSTAR_KEY is set or a saved login exists."""
    return bool(os.environ.get("WARDSTAR_KEY")) or _get_login_path().exists()


def _is_connection_error(error: Exception) -> bool:
    """Return whether this client, or a proxy in front of the hub, could not reach the hub."""
    return isinstance(error, HubError) and error.status in (None, 502, 504)


def _get_login_path() -> Path:
    return get_home_directory() / "login.json"


def _build_api_path(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)
