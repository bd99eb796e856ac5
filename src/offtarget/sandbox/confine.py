"""The kernel's side of the sandbox, reached through ctypes so that it needs no package.

Landlock, or else namespaces, hide the files. A seccomp filter then allows only the system calls
that computing and importing need, which rules out sockets, processes, signals and every write
to the file system.
"""

import ctypes
import errno
import os
import platform
import signal
import struct
import sys
import sysconfig
from pathlib import Path

# Each call's number on (x86-64, AArch64).
_ALLOWED = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "stat": (4, None),
    "fstat": (5, 80),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "brk": (12, 214),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "pread64": (17, 67),
    "writev": (20, 66),
    "mremap": (25, 216),
    "getpid": (39, 172),
    "exit": (60, 93),
    "uname": (63, 160),
    "gettimeofday": (96, 169),
    "gettid": (186, 178),
    "futex": (202, 98),
    "getdents64": (217, 61),
    "restart_syscall": (219, 128),
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "clock_nanosleep": (230, 115),
    "exit_group": (231, 94),
    "newfstatat": (262, 79),
    "getrandom": (318, 278),
}
_OPENAT = (257, 56)
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, name)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _libraries() -> list[Path]:
    """What a program may read: Python's standard library and the shared libraries under it."""
    standard = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in standard.iterdir() if not path.name.endswith("-packages")]
    for folder in ("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"{sys.base_prefix}/lib"):
        paths += Path(folder).glob("*.so*")
        paths += Path(folder).glob("*-linux-*")
    return [path for path in [*paths, Path("/etc/ld.so.cache")] if path.exists()]


def landlock() -> None:
    """Leave this process and its children only the libraries, and those only to read."""
    create_ruleset, add_rule, restrict_self = 444, 445, 446
    read_file, read_folder, every_right = 1 << 2, 1 << 3, (1 << 13) - 1
    ruleset = _call("syscall", create_ruleset, struct.pack("=Q", every_right), 8, 0)
    rules = [(path, read_file | (read_folder if path.is_dir() else 0)) for path in _libraries()]
    for path, rights in [*rules, (Path(sysconfig.get_path("stdlib")), read_folder)]:
        handle = os.open(path, os.O_PATH)
        _call("syscall", add_rule, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", restrict_self, ruleset, 0)
    os.close(ruleset)


def namespaces() -> None:
    """Move this process into a root of its own, with only the libraries and no network."""
    new_mounts, new_ipc, new_user, new_network = 0x20000, 0x8000000, 0x10000000, 0x40000000
    bind, recursive, private = 0x1000, 0x4000, 0x40000
    user, group = os.getuid(), os.getgid()
    _call("unshare", new_user | new_mounts | new_network | new_ipc)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, content in maps.items():
        control = Path("/proc/self", name)
        if control.exists():
            control.write_text(content)
    _call("mount", None, b"/", None, recursive | private, None)
    # Any folder that holds no library serves as the mount point; only this process sees it.
    root, libraries = Path("/dev"), _libraries()
    _call("mount", b"tmpfs", bytes(root), b"tmpfs", 0, b"size=4m")
    for path in libraries:
        inside = root / path.relative_to("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            inside.mkdir(exist_ok=True)
        elif not inside.exists():
            inside.touch()
        _call("mount", bytes(path), bytes(inside), None, bind | recursive, None)
    os.chroot(root)
    os.chdir("/")


def seccomp_filter() -> bytes:
    """A BPF program: the allowed calls, `openat` only for reading, and EPERM for all else."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"no seccomp filter for {sys.platform} {platform.machine()}")
    column, architecture = _MACHINES[platform.machine()]
    load, if_equal, if_any_bit, give = 0x20, 0x15, 0x45, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.EPERM)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse, (load, 0, 0, 0)]
    for numbers in _ALLOWED.values():
        number = numbers[column]
        if number is not None:
            program += [(if_equal, 0, 1, number), allow]
    writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    program += [(if_equal, 0, 3, _OPENAT[column]), (load, 0, 0, 32), (if_any_bit, 1, 0, writes)]
    return b"".join(struct.pack("=HBBI", *line) for line in [*program, allow, refuse])


def seccomp(program: bytes) -> None:
    """Bind this process by `program`, and have it die with its parent."""
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    lines = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(lines))
    _call("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)
