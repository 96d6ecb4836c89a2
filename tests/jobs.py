"""Runs test functions as the ranks of real jobs."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fork_server
import network
import pytest

ROOT = Path(__file__).parents[1]
PACELINE = shutil.which("paceline", path=Path(sys.executable).parent) or "paceline"
TIME_LIMIT = 240
needs_namespaces = pytest.mark.skipif(
    bool(reason := network.why_unavailable()), reason=f"no network namespaces: {reason}"
)


def command(function, pods, ranks_per_pod=1, flags=(), arguments=()):
    shape = ["-n", str(pods), "--ranks-per-pod", str(ranks_per_pod)]
    rank = [str(ROOT / "tests/rank.py"), function.__module__, function.__name__, repr(arguments)]
    return [PACELINE, "run", *shape, *flags, "--", *python_for(function), *rank]


def python_for(function):
    """Ranks come from `fork_server`, which has imported their module or what it has `PRELOADED`.

    A module that tests how processes start and end sets `REAL_PROCESSES` instead.
    """
    module = sys.modules[function.__module__]
    if getattr(module, "REAL_PROCESSES", False):
        return [sys.executable]
    if hasattr(module, "PRELOADED"):
        return fork_server.python("jobs", *module.PRELOADED)
    if hasattr(module, "torch") or "torch" in function.__code__.co_names:
        return python_with_torch()
    return fork_server.python("jobs", module.__name__)


def python_with_torch():
    """All tests share its server, which takes seconds to start."""
    return fork_server.python("jobs", *fork_server.TORCH, "loops", "paceline._torch.backend")


def finish(words, **options):
    return subprocess.run(
        words, capture_output=True, text=True, timeout=TIME_LIMIT, check=False, **options
    )


def run(function, pods, ranks_per_pod=1, flags=(), arguments=(), mtu=None):
    """Calls `function(comm, *arguments)` on every rank. With `mtu`, pods get their own networks."""
    prefix, wrapper = (network.inside(pods, mtu), network.RUN_FLAGS) if mtu else ([], [])
    return finish(prefix + command(function, pods, ranks_per_pod, [*flags, *wrapper], arguments))


def passed(job):
    """The ranks that got to the end of their function."""
    return sorted(int(line[7:]) for line in job.stdout.splitlines() if line.startswith("passed "))


def check(job, ranks, status=0):
    assert (job.returncode, passed(job)) == (status, list(ranks)), job.stdout + job.stderr


def on_ranks(*shapes, flags=()):
    """Makes a test of `function(comm)` on every rank of each shape: (pods, ranks a pod)."""

    def decorate(function):
        def test():
            for pods, ranks_per_pod in shapes:
                check(run(function, pods, ranks_per_pod, flags), range(pods * ranks_per_pod))

        test.on_rank = function
        return test

    return decorate


def expect(error, ranks, call, text=None):
    with pytest.raises(error, match=text) as caught:
        call()
    assert caught.value.ranks == ranks, caught.value


def marker(name="marker"):
    """A file through which ranks can signal without making a call. It goes with the job."""
    return Path(os.environ["PACELINE_SOCKET"]).parents[1] / name


def gather_outside(comm, turn=0):
    """A barrier that leaves no call open on any rank, as one must before causing a fault."""
    marker(f"here {turn} {comm.rank}").touch()
    wait_until(lambda: all(marker(f"here {turn} {rank}").exists() for rank in range(comm.size)))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def interrupt_when(condition):
    """Raises KeyboardInterrupt in the main thread once the condition holds."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupt = lambda: os.kill(os.getpid(), signal.SIGALRM)  # noqa: E731
    threading.Thread(target=lambda: wait_until(condition) and interrupt(), daemon=True).start()


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
