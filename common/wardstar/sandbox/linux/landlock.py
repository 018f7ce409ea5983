"""Landlock rules, which restrict a process's file access and, from ABI 6, the targets of its signals."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from wardstar.errors import SandboxError
from wardstar.sandbox.linux import kernel

SIGNALS_ABI = 6
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION = _PATH_BENEATH = 1
_SCOPE_SOCKETS_AND_SIGNALS = 0b11

_EXECUTE, _WRITE_FILE, _READ_FILE, LIST = 1, 2, 4, 8
_TRUNCATE = 1 << 14
READ = _EXECUTE | _READ_FILE | LIST
WRITE = (1 << 15) - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version. Raise SandboxError if Landlock is unavailable."""
    try:
        return kernel.call_libc("syscall", _CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
    except OSError as error:
        raise SandboxError(
            f"Landlock is not available here ({error.strerror}); use Linux 5.13 or later with `landlock` in "
            "the `lsm=` boot option, or set the sandbox's `runner` to `container`"
        ) from None


def restrict_self(grants: Iterable[tuple[Path, int]], abi: int) -> None:
    """Deny this process all filesystem rights except `grants`. Paths that cannot be opened are skipped."""
    handled_rights = (1 << {1: 13, 2: 14}.get(abi, 15)) - 1
    attributes = struct.pack("=QQQ", handled_rights, 0, _SCOPE_SOCKETS_AND_SIGNALS if abi >= SIGNALS_ABI else 0)
    ruleset = kernel.call_libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in grants:
        try:
            path_fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        if allowed_rights := rights & (handled_rights if path.is_dir() else handled_rights & _FILE_RIGHTS):
            rule = struct.pack("=Qi", allowed_rights, path_fd)
            kernel.call_libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        # A rule is bound to an inode, and /proc allocates a new inode once no descriptor refers to the file.
        if not path.is_relative_to("/proc"):
            os.close(path_fd)
    kernel.call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
