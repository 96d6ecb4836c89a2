"""Starts ranks by forking a process that has imported their test module.

Imports would otherwise take most of the tests' time. `paceline run` starts `stand_in.py` as the
rank. That hands its arguments, environment and output to this server, which forks the real rank.
The stand-in then ends as that rank does, and the rank is killed if its stand-in is.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import uuid

_server = None


def address_for(module):
    """Starts a server for this test module, unless the last one has the same environment."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ}
    variables.pop("PYTEST_CURRENT_TEST", None)
    return _start(module, tuple(variables.items()))


@functools.lru_cache(maxsize=1)
def _start(module, variables):
    global _server
    _stop()
    address = f"paceline-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        words = [sys.executable, __file__, module, str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _server = subprocess.Popen(
            words, env=dict(variables), pass_fds=[listener.fileno()], **pipes
        )
    assert _server.stdout.readline() == b"ready\n", f"{module} cannot be imported"
    return address


@atexit.register
def _stop():
    if _server and _server.returncode is None:
        _server.communicate()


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
            request, streams, _, _ = socket.recv_fds(stand_in, 1 << 20, 3)
            if not request or not _is_own(stand_in):
                stand_in.close()
            elif (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for other in listener, stand_in, *ranks:
                    other.close()
                for _, pidfd in ranks.values():
                    os.close(pidfd)
                return marshal.loads(request), streams
            else:
                os.setpgid(pid, pid)
                ranks[stand_in] = pid, os.pidfd_open(pid)
            for stream in streams:
                os.close(stream)


def _is_own(connection):
    """An abstract socket has no permissions, and a request runs code."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return memoryview(credentials).cast("i")[1] == os.getuid()


def _main(module, listener):
    # There is no garbage yet, and what is frozen need not be searched again by each rank.
    gc.disable()
    importlib.import_module(module)
    jobs = importlib.import_module("jobs")
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")  # Each optimizer does so.
    gc.freeze()
    gc.enable()
    print("ready")

    (sys.argv[1:], variables, folder), streams = _serve(socket.socket(fileno=int(listener)))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    jobs.be_a_rank(*sys.argv[1:])


if __name__ == "__main__":
    _main(*sys.argv[1:])
