"""The additional Landlock grants and seccomp rules that CUDA requires."""

import socket
from collections.abc import Iterator
from pathlib import Path

from wardstar.sandbox.linux import syscalls
from wardstar.sandbox.linux.landlock import READ, WRITE
from wardstar.sandbox.linux.seccomp import ALLOW, ArgumentCondition, Rule

_READABLE_PATHS = (
    "/proc/devices /proc/driver/nvidia /proc/driver/nvidia-caps /proc/sys/vm/mmap_min_addr "
    "/sys/devices/system/memory /sys/module/nvidia /sys/module/nvidia_uvm /usr/local/cuda /usr/local/nvidia"
)


def build_grants() -> Iterator[tuple[Path, int]]:
    """Yield the (path, Landlock rights) pairs for the NVIDIA driver's files and devices."""
    yield from ((Path(path), READ) for path in _READABLE_PATHS.split())
    yield from ((device, WRITE) for device in Path("/dev").glob("nvidia*") if device.is_char_device())
    # The driver writes its threads' names here.
    yield Path("/proc/self/task"), WRITE


def build_rules() -> Iterator[Rule]:
    """Yield the seccomp rules that allow the NVIDIA driver's ioctl and socket calls."""
    yield from syscalls.build_rules("ioctl", ALLOW, ArgumentCondition(1, ord("F") << 8, 0xFF00))
    # The unified memory driver's ioctl numbers start at zero, except for two at 0x30000000.
    yield from syscalls.build_rules("ioctl", ALLOW, ArgumentCondition(1, 0, 0xFFFFF800))
    yield from syscalls.build_rules("ioctl", ALLOW, ArgumentCondition(1, 0x30000000, 0xFFFFFFFC))
    # The driver requires bind and listen to succeed. The socket is unusable, since `connect` stays denied.
    yield from syscalls.build_rules(
        "socket", ALLOW, ArgumentCondition(0, socket.AF_UNIX), ArgumentCondition(1, socket.SOCK_SEQPACKET, 0xF)
    )
    yield from syscalls.build_rules("bind listen", syscalls.FAKE_SUCCESS)
