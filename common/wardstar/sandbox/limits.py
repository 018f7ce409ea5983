"""A sandbox's resource limits, and the reasons for which a child is terminated."""

from dataclasses import dataclass
from enum import IntEnum

from wardstar.errors import InvalidInputError

MAX_SECONDS = 30 * 24 * 3600
MAX_TASKS = 1024
MAX_SCRATCH_FILES = 100_000
PAUSE_AFTER_SECONDS = 1.0


@dataclass(frozen=True)
class Limits:
    """The time and memory limits of one sandbox."""

    seconds: float = 600
    """The wall-clock timeout of each call."""
    memory_mib: int = 4096
    """The memory limit of the child and its descendants together, and the size limit of its scratch directory."""

    def __post_init__(self) -> None:
        if not 0 < self.seconds <= MAX_SECONDS:
            raise InvalidInputError.for_field("seconds", f"must be above 0 and at most {MAX_SECONDS} (30 days)")
        if not self.memory_mib > 0:
            raise InvalidInputError.for_field("memory_mib", "must be above 0")


class TerminationReason(IntEnum):
    """The reason for which a child terminated. The supervising process uses the value as its exit status."""

    DIED = 0
    CLOSED = 10
    TIMEOUT = 11
    MEMORY_LIMIT = 12
    TASK_LIMIT = 13
    SCRATCH_LIMIT = 14
    REPLY_TOO_LARGE = 15
    ACTIVE_WHILE_PAUSED = 16

    @classmethod
    def _missing_(cls, value: object) -> TerminationReason:
        return cls.DIED

    def format_message(self, limits: Limits) -> str:
        """Return the error message for this reason, with the applicable value from `limits`."""
        return "the sandboxed code " + _TERMINATION_MESSAGES[self].format(limits=limits)


_TERMINATION_MESSAGES = {
    TerminationReason.DIED: "died before it replied; look in its log for the cause",
    TerminationReason.CLOSED: "was stopped because its sandbox was closed; start a new one",
    TerminationReason.TIMEOUT: "exceeded its time limit of {limits.seconds:g} s; "
    "do less in one round, or raise the sandbox's `seconds`",
    TerminationReason.MEMORY_LIMIT: "exceeded its memory limit of {limits.memory_mib} MiB; "
    "use less memory, or raise the sandbox's `memory_mib`",
    TerminationReason.TASK_LIMIT: f"exceeded its limit of {MAX_TASKS} processes and threads; start fewer",
    TerminationReason.SCRATCH_LIMIT: "exceeded its scratch limit of {limits.memory_mib} MiB in "
    f"{MAX_SCRATCH_FILES:,} readable files; write less, or raise the sandbox's `memory_mib`",
    TerminationReason.REPLY_TOO_LARGE: "sent a reply above the limit of 1 GiB; return less",
    TerminationReason.ACTIVE_WHILE_PAUSED: "kept running between calls; do all work before replying",
}
