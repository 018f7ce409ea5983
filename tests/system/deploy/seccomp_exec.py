"""Usage: seccomp_exec.py CALL,CALL... COMMAND...

Execute COMMAND with only the listed system calls allowed, as systemd's `SystemCallFilter` does.
"""

import ctypes
import errno
import os
import sys

ALLOW, ERRNO = 0x7FFF0000, 0x00050000

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ERRNO | errno.EPERM))
for name in sys.argv[1].split(","):
    if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
        assert seccomp.seccomp_rule_add(rules, ALLOW, number, 0) == 0
assert seccomp.seccomp_load(rules) == 0
os.execv(sys.argv[2], sys.argv[2:])
