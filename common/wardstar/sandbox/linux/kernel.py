"""Wrappers for system calls that the standard library does not expose."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

SET_PARENT_DEATH_SIGNAL = 1
SET_DUMPABLE = 4
SET_CHILD_SUBREAPER = 36
SET_NO_NEW_PRIVILEGES = 38
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function: str, *arguments: int | bytes | None) -> int:
    """Call the libc `function` and return its result. Raise OSError if the result is negative."""
    result: int = getattr(_libc, function)(
        *(ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    """Call prctl(2) with `option` and one argument."""
    call_libc("prctl", option, value, 0, 0, 0)


def drop_privileges() -> None:
    """Drop all capabilities permanently: with no_new_privs, even root cannot regain them through exec."""
    prctl(SET_NO_NEW_PRIVILEGES, 1)
    call_libc("capset", bytes((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)), bytes(24))


def lower_priority() -> None:
    """Lower the CPU priority and raise the OOM score, so that the kernel favours the supervisor over this process."""
    os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
