"""Starts Python programs by forking a process that has done their imports.

Imports would otherwise take most of the tests' time. `paceline run` starts `stand_in.py` as the
rank. That hands its arguments, environment, output and namespaces to this server, which forks the
real rank. The stand-in then ends as that rank does, and the rank is killed if its stand-in is.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

# What a program that trains has imported by its first step.
TORCH = "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"
FRAMEWORKS = *TORCH, "lightning", "transformers.trainer"
SCIKIT_LEARN = "sklearn.datasets", "sklearn.model_selection"
# These are read as a process starts or imports, so a server cannot follow a change.
_READ_EARLY = "LD_", "OMP_", "PYTHON", "TORCH"
# In the order in which a stand-in passes them. The first gives the right to enter the others.
_NAMESPACES = "user", "mnt", "net"


def python(*modules):
    """A command like `python`, for a script or `-c`, which has imported these modules already."""
    early = tuple(item for item in os.environ.items() if item[0].startswith(_READ_EARLY))
    stand_in = str(Path(__file__).with_name("stand_in.py"))
    return [sys.executable, "-I", "-S", stand_in, _start(modules, early)]


@functools.cache
def _start(modules, _early):
    """Returns the server's address."""
    # A request runs code, and only this user may enter the folder.
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    address = f"{folder.name}/socket"
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONUNBUFFERED": "1"}
    # Each rank registers the backend for itself, since that depends on its job's variables.
    variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # Otherwise each large array is made of fresh pages, which costs NumPy's tests a sixth more.
    variables |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        words = [sys.executable, __file__, str(listener.fileno()), *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = subprocess.Popen(words, env=variables, pass_fds=[listener.fileno()], **pipes)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n", f"{modules} cannot be imported"
    return address


def _serve(listener):
    """Returns only in a forked rank, with its request. It exits when its input is closed."""
    ranks = {}
    while True:
        ready, _, _ = select.select([0, listener, *ranks, *(r[1] for r in ranks.values())], [], [])
        for stand_in, (pid, pidfd) in list(ranks.items()):
            if {0, stand_in, pidfd} & set(ready):
                os.killpg(pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with stand_in, contextlib.suppress(OSError):
                    stand_in.send(b"%d" % status)
                os.close(ranks.pop(stand_in)[1])
        if 0 in ready:
            os._exit(0)
        if listener in ready:
            stand_in, _ = listener.accept()
            request, descriptors, _, _ = socket.recv_fds(stand_in, 1 << 20, 3 + len(_NAMESPACES))
            if not request:
                stand_in.close()
            elif (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for other in listener, stand_in, *ranks:
                    other.close()
                for _, pidfd in ranks.values():
                    os.close(pidfd)
                return marshal.loads(request), descriptors
            else:
                os.setpgid(pid, pid)
                ranks[stand_in] = pid, os.pidfd_open(pid)
            for descriptor in descriptors:
                os.close(descriptor)


def _take_over(descriptors):
    for number, stream in enumerate(descriptors[:3]):
        os.dup2(stream, number)
    for name, namespace in zip(_NAMESPACES, descriptors[3:], strict=True):
        is_another = not os.path.samefile(namespace, f"/proc/self/ns/{name}")
        if is_another and ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            raise OSError(ctypes.get_errno(), f"the {name} namespace cannot be entered")
    for descriptor in descriptors:
        os.close(descriptor)


def _run():
    if sys.argv[0] == "-c":
        sys.path[0] = ""
        exec(sys.argv.pop(1), {"__name__": "__main__"})  # noqa: S102
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


def _main(listener, *modules):
    has_returned = False

    # With torch, Python's shutdown takes half a second. This handler is the last to run before it.
    @atexit.register
    def skip_shutdown():
        may_skip = "torch" in sys.modules and not os.environ.get("FULL_SHUTDOWN")
        if may_skip and has_returned and not paceline._failures.first_unseen():
            os._exit(0)

    # There is no garbage yet, and what is frozen need not be searched again by each rank.
    gc.disable()
    import paceline._failures
    import paceline._torch

    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    print("ready")

    (sys.argv, variables, folder), descriptors = _serve(socket.socket(fileno=int(listener)))
    _take_over(descriptors)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    if torch := sys.modules.get("torch"):
        paceline._torch.register()
        torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    _run()
    has_returned = True


if __name__ == "__main__":
    _main(*sys.argv[1:])
