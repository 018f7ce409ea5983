"""A compiler from rules to seccomp BPF filters, and the handler for the filter's user notifications."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from wardstar.sandbox.linux import kernel

ALLOW, NOTIFY_SUPERVISOR, _KILL = 0x7FFF0000, 0x7FC00000, 0x80000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _RESPOND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_ALL_BITS = 0xFFFFFFFF


class Syscall(NamedTuple):
    """A system call's number on each architecture, or None where the call does not exist."""

    x86_64: int
    aarch64: int | None


class ArgumentCondition(NamedTuple):
    """A condition that holds when the low 32 bits of the argument at `position`, ANDed with `mask`, equal `value`."""

    position: int
    value: int
    mask: int = _ALL_BITS


class Rule(NamedTuple):
    """The seccomp `action` to return for `syscall` when all `conditions` hold."""

    syscall: Syscall
    action: int
    conditions: tuple[ArgumentCondition, ...] = ()


SECCOMP = Syscall(317, 277)
_ARCHITECTURE = Syscall(0xC000003E, 0xC00000B7)
# System calls added since Linux 5.1 (io_uring, clone3, openat2, pidfd_*, …) and all x32 calls start at this number.
_FIRST_RECENT_SYSCALL = 424


def make_errno_action(error_number: int) -> int:
    """Return the action that skips a system call and reports `error_number`. With 0, the call appears to succeed."""
    return 0x00050000 | error_number


def install_filter(rules: Iterable[Rule], *, listen: bool) -> int:
    """Install a filter for `rules`. Return the notification descriptor if `listen` is set, and 0 otherwise."""
    machine = os.uname().machine
    code = compile_filter(rules, machine)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    return kernel.call_libc("syscall", getattr(SECCOMP, machine), _SET_FILTER, _NEW_LISTENER * listen, program)


def compile_filter(rules: Iterable[Rule], machine: str) -> bytes:
    """Return the BPF program for `rules` on the architecture `machine`.

    The first matching rule applies. Unmatched calls are allowed, except that recent ones fail with ENOSYS.
    """
    code = [
        _encode_instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _encode_instruction(_IF_EQUAL, getattr(_ARCHITECTURE, machine), skip_if_true=1),
        _encode_instruction(_RETURN, _KILL),
    ]
    for rule in rules:
        if (number := getattr(rule.syscall, machine)) is None:
            continue
        block = [_encode_instruction(_RETURN, rule.action)]
        for position, value, mask in rule.conditions:
            load = _encode_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * position)
            block = [
                load,
                _encode_instruction(_AND, mask),
                _encode_instruction(_IF_EQUAL, value, skip_if_false=len(block)),
                *block,
            ]
        code += [
            _encode_instruction(_LOAD, _NUMBER_OFFSET),
            _encode_instruction(_IF_EQUAL, number, skip_if_false=len(block)),
            *block,
        ]
    code += [
        _encode_instruction(_LOAD, _NUMBER_OFFSET),
        _encode_instruction(_IF_AT_LEAST, _FIRST_RECENT_SYSCALL, skip_if_false=1),
        _encode_instruction(_RETURN, make_errno_action(errno.ENOSYS)),
        _encode_instruction(_RETURN, ALLOW),
    ]
    return b"".join(code)


def _encode_instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_true, skip_if_false, operand)


def handle_signal_notification(listener: int, group_id: int) -> None:
    """Answer one pending notification, allowing the signal only if its target is in the process group `group_id`."""
    with suppress(FileNotFoundError, InterruptedError):  # The sending process was interrupted or has exited.
        request = fcntl.ioctl(listener, _RECEIVE, bytes(80))
        notification_id, target_pid = struct.unpack_from("=Q24xi", request)
        try:
            is_in_group = os.getpgid(target_pid) == group_id if target_pid > 0 else target_pid in (0, -group_id)
            error_number = 0 if is_in_group else errno.EPERM
        except OSError as error:
            error_number = error.errno or errno.EPERM
        response = struct.pack("=QqiI", notification_id, 0, -error_number, 0 if error_number else _CONTINUE)
        fcntl.ioctl(listener, _RESPOND, response)
