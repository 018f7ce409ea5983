"""The exceptions that Wardstar raises deliberately. Each message names the cause and how to fix it."""

from collections.abc import Sequence
from enum import StrEnum


class WardstarError(Exception):
    """The base class of all of Wardstar's exceptions."""


class InvalidInputError(WardstarError, ValueError):
    """An analysis, a configuration or a message is invalid. `fields` holds (field path, message) pairs."""

    def __init__(self, message: str, fields: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.fields = fields

    @classmethod
    def for_field(cls, field: str, message: str) -> InvalidInputError:
        """Return an error for the single field at the dotted path `field`."""
        return cls(f"{field}: {message}", [(field, message)])


class SourceError(WardstarError):
    """A hospital's data cannot be read. The message is for its steward only, and must not leave the node."""


class SettingRequiredError(SourceError):
    """Data is unreadable without the dataset setting `setting`, which a node and the simulator take differently."""

    def __init__(self, prefix: str, setting: str, suffix: str) -> None:
        super().__init__(prefix, setting, suffix)
        self._prefix, self.setting, self._suffix = prefix, setting, suffix

    def format_message(self, instruction: str) -> str:
        """Return the message, with `instruction` as the phrase that tells the user how to give the setting."""
        return f"{self._prefix}{instruction}{self._suffix}"

    def __str__(self) -> str:
        return self.format_message(f"set the dataset's `{self.setting}`")


class SandboxError(WardstarError):
    """User code cannot be confined, or its process died or exceeded a limit."""


class ScriptError(WardstarError):
    """User code raised an exception or returned an unusable value."""


class RefusalCode(StrEnum):
    """The only information that a site gives the hub about why it does not answer."""

    REJECTED = "rejected"
    REVOKED = "revoked"
    TIGHTENED = "tightened"
    EXPIRED = "expired"
    OUTSIDE_STUDY = "outside_study"
    EXACT_NOT_ALLOWED = "exact_not_allowed"
    FILTERS_ON_ID = "filters_on_id"
    OVER_BUDGET = "over_budget"
    STUDY_SPENT = "study_spent"
    TOO_FEW_SITES = "too_few_sites"
    NEEDS_SITE_NOISE = "needs_site_noise"
    UNTRUSTED_KEY = "untrusted_key"
    BAD_REQUEST = "bad_request"
    ANSWER_GONE = "answer_gone"
    LEDGER_RESTORED = "ledger_restored"
    UNKNOWN_DATASET = "unknown_dataset"
    UNKNOWN_COLUMN = "unknown_column"
    UNSUPPORTED = "unsupported"
    SOURCE_UNREACHABLE = "source_unreachable"
    TOO_MUCH_DATA = "too_much_data"
    OUT_OF_BOUNDS = "out_of_bounds"
    NO_SANDBOX = "no_sandbox"
    SCRIPT_FAILED = "script_failed"
    INTERNAL = "internal"

    @property
    def explanation(self) -> str:
        """The message shown to the researcher for this code."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    RefusalCode.REJECTED: "its steward rejected the request",
    RefusalCode.REVOKED: "its steward revoked the approval",
    RefusalCode.TIGHTENED: "its steward has made its settings stricter since approving; submit it again",
    RefusalCode.FILTERS_ON_ID: "an exact analysis may not pick patients by id; filter on other columns",
    RefusalCode.EXPIRED: "the study has ended; open a new one",
    RefusalCode.OUTSIDE_STUDY: "the analysis goes beyond the study that its steward approved",
    RefusalCode.EXACT_NOT_ALLOWED: "it does not allow exact analyses; give an epsilon, or ask its steward",
    RefusalCode.OVER_BUDGET: "its privacy budget does not cover the cost; lower epsilon, or ask its steward",
    RefusalCode.STUDY_SPENT: "what is left of the study's share does not cover it; lower epsilon, or open a new study",
    RefusalCode.TOO_FEW_SITES: "it answers only together with more sites; add sites",
    RefusalCode.NEEDS_SITE_NOISE: "it does not trust the hub with an answer that has so little noise",
    RefusalCode.UNTRUSTED_KEY: "a peer's key is not the one it knows; its steward must confirm the new key",
    RefusalCode.BAD_REQUEST: "the hub's request does not fit what was approved",
    RefusalCode.ANSWER_GONE: "it no longer holds its answer to this round; run the analysis again",
    RefusalCode.LEDGER_RESTORED: "its ledger was restored from a backup or replaced; its steward must settle it first",
    RefusalCode.UNKNOWN_DATASET: "it does not offer this dataset; see `wardstar sites`",
    RefusalCode.UNKNOWN_COLUMN: "its table lacks a column that the analysis names; ask its steward for the names",
    RefusalCode.UNSUPPORTED: "it cannot run this method or query; ask its steward",
    RefusalCode.SOURCE_UNREACHABLE: "its data source is unreachable or unreadable; ask its steward",
    RefusalCode.TOO_MUCH_DATA: "the script's data there is over 1 GiB of files or 256 MiB of FHIR; narrow its query",
    RefusalCode.OUT_OF_BOUNDS: "its total lies outside the bound that the method declared",
    RefusalCode.NO_SANDBOX: "it has no working sandbox for scripts; its steward can run `wardstar node doctor`",
    RefusalCode.SCRIPT_FAILED: "the script failed there; its steward has the traceback",
    RefusalCode.INTERNAL: "its node met an error; its steward has the details",
}


class SiteRefusedError(WardstarError):
    """A site refuses to answer. Only `reason` reaches the hub; `detail` stays at the node."""

    def __init__(self, reason: RefusalCode, detail: str = "") -> None:
        super().__init__(detail or reason.explanation)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[RefusalCode, str]]:
        return SiteRefusedError, (self.reason, str(self))


class AnalysisFailedError(WardstarError):
    """An analysis ended without a result."""


class HubError(WardstarError):
    """The hub is unreachable or rejected a request. `status` is the HTTP status code, if there is one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_permanent(self) -> bool:
        """Whether a retry cannot succeed: true for a 4xx status other than 408 and 429."""
        return self.status is not None and 400 <= self.status < 500 and self.status not in (408, 429)
