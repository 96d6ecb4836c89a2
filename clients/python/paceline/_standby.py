"""Usage: python -m paceline._standby (SCRIPT | -m MODULE) ARGUMENT...

Imports torch, and forks processes that wait to run the program as ranks. The launcher starts it,
and `sidecar/command/src/launcher/standby.rs` describes what they tell each other. Nothing of the
program itself is imported ahead, since it may read its rank at any time.
"""

from __future__ import annotations

import atexit
import builtins
import ctypes
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import time
import types
from importlib.machinery import SourceFileLoader

from paceline import _native

_PRELOADED = "torch._dynamo", "numpy.random", "paceline._loop.loop", "paceline._torch.backend"
_PR_SET_PDEATHSIG = 1


def _serve(launcher: int) -> None:
    """Returns only in a process that is to become a rank."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    while True:
        descriptors = [fd for _ in range(3) for fd in socket.recv_fds(requests, 1, 1)[1]]
        if len(descriptors) < 3:
            os._exit(0)
        # The process in between ends at once, and the launcher inherits its child.
        if (between := os.fork()) == 0:
            between = os.getpid()
            if os.fork():
                os._exit(0)
            requests.close()
            while os.getppid() == between:
                time.sleep(0.001)
            return _stand_by(launcher, *descriptors)
        os.waitpid(between, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _stand_by(launcher: int, channel: int, out: int, errors: int) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != launcher:
        os._exit(0)
    for number, stream in (1, out), (2, errors):
        os.dup2(stream, number)
        os.close(stream)
    try:
        os.write(channel, os.getpid().to_bytes(4, "big"))
        with open(channel, "rb") as variables:
            entries = variables.read().split(b"\0")[:-1]
    except OSError:
        entries = []
    if not entries:
        os._exit(0)
    os.environb.update(entry.partition(b"=")[::2] for entry in entries)


def _main() -> None:
    launcher, is_module = os.getppid(), sys.argv[1] == "-m"
    sys.argv = sys.argv[2:] if is_module else sys.argv[1:]
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    # There is no garbage yet, and a rank that never searches these objects shares their pages.
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    # Some extension modules report what is not freed at exit as leaked.
    atexit.register(gc.unfreeze)
    _serve(launcher)

    _native.begin_program()
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    _run(is_module)


def _run(is_module: bool) -> None:
    """As Python would, in a `__main__` that stays for threads and exit handlers."""
    sys.modules["paceline._standby"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    if is_module:
        runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
    elif (path := os.path.abspath(sys.argv[0])).endswith(".py"):
        main.__file__, main.__loader__ = path, (loader := SourceFileLoader("__main__", path))
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))  # noqa: S102
    else:
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    _main()
