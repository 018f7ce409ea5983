"""Seccomp rules for the system calls that Landlock and dropped capabilities do not restrict."""

import errno
import os
import socket
import termios
from collections.abc import Iterator

from wardstar.sandbox.linux.seccomp import (
    ALLOW,
    NOTIFY_SUPERVISOR,
    SECCOMP,
    ArgumentCondition,
    Rule,
    Syscall,
    make_errno_action,
)

# fmt: off
SYSCALLS = {
    "accept": Syscall(43, 202), "accept4": Syscall(288, 242), "add_key": Syscall(248, 217), "bind": Syscall(49, 200),
    "bpf": Syscall(321, 280), "chmod": Syscall(90, None), "chown": Syscall(92, None), "clone": Syscall(56, 220),
    "close_range": Syscall(436, 436), "connect": Syscall(42, 203), "faccessat2": Syscall(439, 439),
    "fallocate": Syscall(285, 47), "fanotify_init": Syscall(300, 262), "fchmod": Syscall(91, 52),
    "fchmodat": Syscall(268, 53), "fchown": Syscall(93, 55), "fchownat": Syscall(260, 54), "fcntl": Syscall(72, 25),
    "fremovexattr": Syscall(199, 16), "fsetxattr": Syscall(190, 7), "futimesat": Syscall(261, None),
    "get_robust_list": Syscall(274, 100), "getxattr": Syscall(191, 8), "inotify_add_watch": Syscall(254, 27),
    "ioctl": Syscall(16, 29), "ioprio_set": Syscall(251, 30), "kcmp": Syscall(312, 272), "keyctl": Syscall(250, 219),
    "kill": Syscall(62, 129), "lchown": Syscall(94, None), "lgetxattr": Syscall(192, 9), "listen": Syscall(50, 201),
    "listxattr": Syscall(194, 11), "llistxattr": Syscall(195, 12), "lremovexattr": Syscall(198, 15),
    "lsetxattr": Syscall(189, 6), "memfd_create": Syscall(319, 279), "migrate_pages": Syscall(256, 238),
    "move_pages": Syscall(279, 239), "mq_open": Syscall(240, 180), "mq_unlink": Syscall(241, 181),
    "msgctl": Syscall(71, 187), "msgget": Syscall(68, 186), "msgrcv": Syscall(70, 188), "msgsnd": Syscall(69, 189),
    "open": Syscall(2, None), "openat": Syscall(257, 56), "perf_event_open": Syscall(298, 241),
    "prlimit64": Syscall(302, 261), "process_vm_readv": Syscall(310, 270), "process_vm_writev": Syscall(311, 271),
    "ptrace": Syscall(101, 117), "removexattr": Syscall(197, 14), "request_key": Syscall(249, 218),
    "rt_sigqueueinfo": Syscall(129, 138), "rt_tgsigqueueinfo": Syscall(297, 240),
    "sched_setaffinity": Syscall(203, 122), "sched_setattr": Syscall(314, 274), "sched_setparam": Syscall(142, 118),
    "sched_setscheduler": Syscall(144, 119), "seccomp": SECCOMP, "semctl": Syscall(66, 191),
    "semget": Syscall(64, 190), "semop": Syscall(65, 193), "semtimedop": Syscall(220, 192), "setns": Syscall(308, 268),
    "setpgid": Syscall(109, 154), "setpriority": Syscall(141, 140), "setsid": Syscall(112, 157),
    "setxattr": Syscall(188, 5), "shmat": Syscall(30, 196), "shmctl": Syscall(31, 195), "shmget": Syscall(29, 194),
    "socket": Syscall(41, 198), "socketpair": Syscall(53, 199), "syslog": Syscall(103, 116),
    "tgkill": Syscall(234, 131), "tkill": Syscall(200, 130), "truncate": Syscall(76, 45), "unshare": Syscall(272, 97),
    "userfaultfd": Syscall(323, 282), "utime": Syscall(132, None), "utimensat": Syscall(280, 88),
    "utimes": Syscall(235, None),
}
# fmt: on

_DENY, FAKE_SUCCESS = make_errno_action(errno.EPERM), make_errno_action(0)
_NAMESPACE_FLAGS = 0x7E020000
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE = 8, 15, 1024
_HARMLESS_IOCTLS = ("TCGETS", "TIOCGWINSZ", "FIONREAD", "FIONBIO", "FIOCLEX", "FIONCLEX")


def build_process_sandbox_rules(*, filter_signals: bool, guard_truncation: bool) -> list[Rule]:
    """Return the rules for a child of the process runner.

    `filter_signals` refers signal calls to the supervisor, and `guard_truncation` denies truncation by path. Both cover
    gaps in older Landlock ABIs.
    """
    process_rules = [*_build_process_rules(), *_build_metadata_rules(), *_build_kernel_object_rules()]
    if filter_signals:
        process_rules += build_rules("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", NOTIFY_SUPERVISOR)
    if guard_truncation:
        process_rules += _build_truncation_rules()
    return [*process_rules, *build_container_rules()]


def build_container_rules() -> list[Rule]:
    """Return the rules that apply in a container too, where namespaces provide the remaining isolation.

    They are needed because older Docker engines allow io_uring, and a mounted directory can contain a socket.
    """
    return [*_build_network_rules(), *build_rules("close_range faccessat2", ALLOW)]


def build_rules(names: str, action: int, *conditions: ArgumentCondition) -> list[Rule]:
    """Return one rule with `action` and `conditions` for each space-separated system call in `names`."""
    return [Rule(SYSCALLS[name], action, conditions) for name in names.split()]


def _build_network_rules() -> Iterator[Rule]:
    # A connected stream pair cannot reach other sockets, whereas a datagram pair could send to any address.
    yield from build_rules(
        "socketpair", ALLOW, ArgumentCondition(0, socket.AF_UNIX), ArgumentCondition(1, socket.SOCK_STREAM, 0xF)
    )
    yield from build_rules("socket socketpair bind connect listen accept accept4", _DENY)


def _build_process_rules() -> Iterator[Rule]:
    # No process can leave the process group, so one killpg stops or kills all of them.
    yield from build_rules("setsid setpgid", _DENY)
    yield from build_rules("clone", ALLOW, ArgumentCondition(0, 0, _NAMESPACE_FLAGS))
    yield from build_rules("clone unshare setns", _DENY)
    yield from build_rules("prlimit64 sched_setaffinity", ALLOW, ArgumentCondition(0, 0))
    yield from build_rules("setpriority", ALLOW, ArgumentCondition(0, os.PRIO_PROCESS), ArgumentCondition(1, 0))
    # OpenMP aborts if it cannot set a thread's affinity, and it passes the thread id instead of 0.
    yield from build_rules("sched_setaffinity", FAKE_SUCCESS)
    yield from build_rules("prlimit64 setpriority ioprio_set sched_setattr sched_setparam sched_setscheduler", _DENY)
    yield from build_rules("ptrace process_vm_readv process_vm_writev kcmp get_robust_list", _DENY)
    yield from build_rules("migrate_pages move_pages", _DENY)
    for command in (_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE):
        yield from build_rules("fcntl", _DENY, ArgumentCondition(1, command))


def _build_metadata_rules() -> Iterator[Rule]:
    # Seccomp cannot inspect paths, so these calls succeed without effect, which lets file copies work. The exception is
    # setting a path's times to now: `Path.touch` treats success as proof that the file exists.
    yield from build_rules("utimensat", FAKE_SUCCESS, ArgumentCondition(1, 0))
    yield from build_rules("utimensat", _DENY, ArgumentCondition(2, 0))
    yield from build_rules("chmod fchmod fchmodat chown fchown lchown fchownat", FAKE_SUCCESS)
    yield from build_rules("utime utimes futimesat utimensat", FAKE_SUCCESS)
    yield from build_rules(
        "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr", make_errno_action(errno.ENOTSUP)
    )
    yield from build_rules("getxattr lgetxattr listxattr llistxattr", make_errno_action(errno.ENOTSUP))
    yield from build_rules("inotify_add_watch fanotify_init", _DENY)
    for name in _HARMLESS_IOCTLS:
        yield from build_rules("ioctl", ALLOW, ArgumentCondition(1, getattr(termios, name)))
    yield from build_rules("ioctl", make_errno_action(errno.ENOTTY))
    # Landlock does not check opens with access mode 3 (neither read nor write).
    yield from _deny_open_flags(os.O_ACCMODE, os.O_ACCMODE)


def _build_truncation_rules() -> Iterator[Rule]:
    yield from build_rules("truncate", _DENY)
    yield from _deny_open_flags(os.O_RDONLY | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC)


def _deny_open_flags(flags: int, mask: int) -> Iterator[Rule]:
    yield from build_rules("open", _DENY, ArgumentCondition(1, flags, mask))
    yield from build_rules("openat", _DENY, ArgumentCondition(2, flags, mask))


def _build_kernel_object_rules() -> Iterator[Rule]:
    """Deny objects that are shared with other processes, or use memory or disk that the supervisor cannot measure."""
    yield from build_rules("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl", _DENY)
    yield from build_rules("mq_open mq_unlink add_key request_key keyctl syslog", _DENY)
    yield from build_rules("bpf perf_event_open userfaultfd seccomp", _DENY)
    yield from build_rules("memfd_create", make_errno_action(errno.ENOSYS))
    yield from build_rules("fallocate", make_errno_action(errno.ENOTSUP))
