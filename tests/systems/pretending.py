"""Shows longtail's modules, and no others, the standard library of another system.

It must come before their import, so it needs a process of its own.
"""

import builtins
import ctypes
import fcntl
import mmap
import os
import re
import resource
import sys

import pyarrow.compute as pc

LINUX_ONLY = (
    r"posix_f.*|POSIX_FADV_.*|preadv2|pwritev2|RWF_.*|sync_file_range|fdatasync|fallocate|O_DIRECT"
    r"|O_TMPFILE|copy_file_range|splice|memfd_create|eventfd|pipe2|pidfd_.*|sched_.etaffinity"
    r"|prctl|prlimit|renameat2|mremap|malloc_trim|__errno_location|RUSAGE_THREAD|F_.ETPIPE_SZ"
    r"|MAP_POPULATE|MADV_(HUGEPAGE|NOHUGEPAGE|DONTFORK|DONTDUMP|REMOVE)"
)
UNIX_ONLY = (
    r"pread.*|pwrite.*|fork|register_at_fork|getuid|sysconf|MAP_.*|MADV_.*|PROT_.*|clock_gettime"
    r"|CLOCK_.*"
)
F_FULLFSYNC = 51
full_syncs = []
"""The inodes that were synced through the drive's cache."""


class Altered:
    def __init__(self, real, lacks, **changes):
        vars(self).update(changes, _real=real, _lacks=lacks)

    def __getattr__(self, name):
        if re.fullmatch(self._lacks, name):
            raise AttributeError(f"This system has no {name}")
        return getattr(self._real, name)


def macos():
    def control(descriptor, command, *arguments):
        if command == F_FULLFSYNC:
            return full_syncs.append(os.fstat(descriptor).st_ino)
        return fcntl.fcntl(descriptor, command, *arguments)

    def library(name):
        return Altered(ctypes.CDLL(name), LINUX_ONLY)

    def strptime(text, form, *arguments, real=pc.strptime, **options):
        if "%z" in form:
            text = pc.if_else(pc.match_substring_regex(text, r"[+-]\d{4}$"), text, None)
        return real(text, form, *arguments, **options)

    pc.strptime = strptime
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    _show(
        sys=Altered(sys, LINUX_ONLY, platform="darwin"),
        os=Altered(os, LINUX_ONLY),
        mmap=Altered(mmap, LINUX_ONLY, MADV_DONTNEED=mmap.MADV_NORMAL),  # It frees nothing there.
        fcntl=Altered(fcntl, LINUX_ONLY, fcntl=control, F_FULLFSYNC=F_FULLFSYNC),
        resource=Altered(resource, LINUX_ONLY),
        ctypes=Altered(ctypes, LINUX_ONLY, CDLL=library),
    )


def windows():
    lacks = f"{LINUX_ONLY}|{UNIX_ONLY}"
    _show(
        sys=Altered(sys, lacks, platform="win32"),
        os=Altered(os, lacks),
        mmap=Altered(mmap, lacks),
        fcntl=None,
        resource=None,
    )


def _show(**modules):
    def altered_import(name, globals=None, *arguments, real=builtins.__import__, **options):
        if name not in modules or not (globals or {}).get("__name__", "").startswith("longtail"):
            return real(name, globals, *arguments, **options)
        if modules[name] is None:
            raise ModuleNotFoundError(f"This system has no {name}")
        return modules[name]

    assert "longtail" not in sys.modules
    builtins.__import__ = altered_import
