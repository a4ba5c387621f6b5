"""Takes from Ladle what macOS or Windows lacks, in each process with this folder on its path.

OTHER_SYSTEM is "darwin" or "win32". Other libraries, which were built for Linux, keep everything.
"""

import builtins
import errno
import multiprocessing
import os
import re
import sys
from types import ModuleType

SYSTEM = os.environ["OTHER_SYSTEM"]
LINUX_ONLY = (
    r"os\.(memfd_create|posix_f.*|sched_.*affinity|sched_set.*|SCHED_BATCH|pidfd_open|eventfd"
    r"|pipe2|splice|copy_file_range|fdatasync|O_TMPFILE|O_DIRECT)"
    r"|mmap\.(MADV_(REMOVE|HUGEPAGE|DONTFORK)|MAP_POPULATE)|select\.epoll|resource\.prlimit"
)
POSIX_ONLY = (
    r"os\.(fork|register_at_fork|p(read|write)v?|get(e?uid|pgid|pgrp|loadavg)|killpg|setsid|nice"
    r"|sysconf|statvfs|uname|lockf|sched_.*|O_NONBLOCK|O_CLOEXEC|WNOHANG)"
    r"|mmap\.(MADV|MAP|PROT)_.*|select\.poll|socket\.AF_UNIX"
    r"|signal\.(SIG(KILL|ALRM|HUP|PIPE|BUS|CHLD|USR.)|alarm|setitimer|pthread_.*)"
)
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}

WINDOWS = SYSTEM == "win32"
ABSENT = re.compile(f"{LINUX_ONLY}|{POSIX_ONLY}" if WINDOWS else LINUX_ONLY)
CHANGED = {"sys.platform": SYSTEM, "os.name": "nt" if WINDOWS else "posix"}


class View(ModuleType):
    def __getattr__(self, name):
        full = f"{self.__name__}.{name}"
        if ABSENT.fullmatch(full):
            raise AttributeError(f"{SYSTEM} has no {full}")
        return CHANGED.get(full) or getattr(sys.modules[self.__name__], name)


def in_ladle(namespace):
    return str((namespace or {}).get("__name__")).partition(".")[0] == "ladle"


def import_(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if in_ladle(globals):
        if WINDOWS and name in POSIX_MODULES:
            raise ModuleNotFoundError(f"{SYSTEM} has no module {name}", name=name)
        if name in ("mmap", "os", "resource", "select", "signal", "socket", "sys"):
            real(name)
            return View(name)
    return real(name, globals, locals, fromlist, level)


def called_by_ladle():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"].split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return in_ladle(frame.f_globals)


def audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        if str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")) and called_by_ladle():
            raise FileNotFoundError(errno.ENOENT, f"{SYSTEM} has no such file", arguments[0])
    elif event == "ctypes.dlsym" and arguments[1] == "prctl" and called_by_ladle():
        raise AttributeError(f"{SYSTEM} has no prctl")


builtins.__import__ = import_
sys.addaudithook(audit)
multiprocessing.set_start_method("spawn")
