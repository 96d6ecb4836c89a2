"""The `paceline` command."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import faults
import jobs
import pytest
from jobs import PACELINE, finish

REAL_PROCESSES = True


def shell(flags, script, **options):
    return finish([PACELINE, "run", *flags.split(), "--", "sh", "-c", script], **options)


def test_ranks_get_torchruns_variables_and_no_secret(tmp_path):
    script = 'echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $PACELINE_RESTART_COUNT $MASTER_ADDR; test -S "$PACELINE_SOCKET" && test $MASTER_PORT -gt 0 && ! env | grep -f "${PACELINE_SOCKET%/*}/token"'  # noqa: E501
    job = shell("-n 3 --ranks-per-pod 2", script, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert (job.returncode, job.stderr) == (0, "")
    assert sorted(job.stdout.splitlines()) == [f"{r} 6 {r % 2} 2 0 127.0.0.1" for r in range(6)]
    assert list(tmp_path.iterdir()) == []


def chatter(comm):
    for _ in range(50):
        for piece in ("<", str(comm.rank) * 9000, ">\n"):
            os.write(1 + comm.rank % 2, piece.encode())
            comm.barrier()


def test_lines_of_different_ranks_do_not_mix():
    output = subprocess.check_output(
        jobs.command(chatter, 2, 2), stderr=subprocess.STDOUT, text=True
    )
    lines = [line for line in output.splitlines() if not line.startswith("passed")]
    assert sorted(lines) == [f"<{str(rank) * 9000}>" for rank in range(4) for _ in range(50)]


def test_a_failure_ends_the_rest_after_the_grace_and_is_reported():
    job = shell("-n 3 --grace 0.2", '[ $RANK = 1 ] && exit 7; trap "" TERM; sleep 600')
    assert (job.returncode, job.stderr) == (
        7,
        "paceline: rank 1 failed first: it exited with status 7\n",
    )


def test_a_job_fails_once_fewer_than_min_pods_remain():
    assert shell("-n 3 --min-pods 2", "[ $RANK != 0 ]").returncode == 0
    assert shell("-n 3 --min-pods 2", "[ $RANK = 0 ]").returncode == 1


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("run -n 2 -- no-such-program", 'could not start "no-such-program"'),
        ("run -n 0 -- true", "0 is not in 1..="),
        ("run -n 2 --min-pods 3 -- true", "only 2 pods"),
        ("run -n 2 --timeout soon -- true", "a number of seconds"),
        ("run -n 2 --pod-wrapper no-such-wrapper -- true", 'cannot start "no-such-wrapper"'),
        ("run -n 2 --pod-wrapper false -- true", "its sidecar exited with status 1"),
        ("bench alltogether", "allreduce, allgather, reduce_scatter"),
        ("bench --sizes 4X", "such as 8, 4K or 64M"),
    ],
)
def test_wrong_arguments_are_named(words, text):
    job = finish([PACELINE, *words.split()])
    assert job.returncode != 0 and text in job.stderr


def lingers(comm):
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getpid(), faults.sidecar_pid(), stray.pid)
    comm.recv(None)


@contextlib.contextmanager
def lingering_job(folder):
    environment = {**os.environ, "TMPDIR": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(jobs.command(lingers, 2, 2), env=environment, **pipes) as job:
        try:
            yield job, [[int(pid) for pid in job.stdout.readline().split()] for _ in range(4)]
        finally:
            job.terminate()
            job.communicate()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_everything(tmp_path, stop):
    with lingering_job(tmp_path) as (job, pids):
        job.send_signal(stop)
        assert job.wait(jobs.TIME_LIMIT) == 128 + stop
    assert all(jobs.is_gone(pid) for rank in pids for pid in rank)
    assert list(tmp_path.iterdir()) == []


def test_ranks_and_sidecars_die_with_a_killed_run(tmp_path):
    with lingering_job(tmp_path) as (job, pids):
        job.kill()
    for rank, sidecar, stray in pids:
        os.kill(stray, signal.SIGKILL)
        jobs.wait_until(lambda pids=(rank, sidecar): all(map(jobs.is_gone, pids)))


def sidecar_arguments():
    return Path(f"/proc/{faults.sidecar_pid()}/cmdline").read_text().split("\0")[:-1]


@jobs.on_ranks((2, 1))
def test_strangers_cannot_join_or_disturb_the_coordinator(comm):
    words = sidecar_arguments()
    folder = jobs.marker(f"stranger {comm.rank}")
    folder.mkdir()
    (folder / "token").write_text("a guess")
    words[words.index("--sockets") + 1] = folder
    assert "another sidecar has registered" in finish(words).stderr
    words[words.index("--token-file") + 1] = folder / "token"
    assert "its token is not one of this job's" in finish(words).stderr

    port = int(re.search(r"--coordinator=127\.0\.0\.1:(\d+)", " ".join(sidecar_arguments()))[1])
    with socket.create_connection(("127.0.0.1", port)) as tcp, contextlib.suppress(ConnectionError):
        tcp.sendall(b"GET / HTTP/1.1\r\n\r\n")
        while tcp.recv(4096):
            pass
    assert comm.regroup().allreduce(1) == 2


def test_a_sidecar_answers_probes_and_refuses_a_second_launcher(tmp_path):
    sockets = '--sockets "${PACELINE_SOCKET%/*}"'
    job = shell("-n 1", f"{PACELINE} probe {sockets} && ! {PACELINE} launch {sockets} -- true")
    assert (job.returncode, job.stderr) == (
        0,
        "paceline: this pod's sidecar has another launcher\n",
    )
    probe = finish([PACELINE, "probe", "--sockets", tmp_path])
    assert probe.returncode == 1 and "no sidecar listens" in probe.stderr


@pytest.mark.parametrize(
    ("collective", "factor"),
    [
        ("allreduce", 4 / 3),
        ("AllGather", 2 / 3),
        ("reduce_scatter", 2 / 3),
        ("broadcast", 1),
        ("alltoall", 2 / 3),
    ],
)
def test_bench_reports_bandwidths_and_no_wrong_values(collective, factor):
    bench = [
        PACELINE,
        "run",
        "-n",
        "3",
        "--",
        PACELINE,
        "bench",
        collective,
        "--time",
        "0",
        "--sizes",
    ]
    rows = json.loads(finish([*bench, "12,3k,3M", "--json"]).stdout)["results"]
    assert [(row["size_bytes"], row["wrong"]) for row in rows] == [(12, 0), (3072, 0), (3 << 20, 0)]
    for row in rows:
        assert row["algbw_gb_per_s"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1000)
        assert row["busbw_gb_per_s"] == pytest.approx(row["algbw_gb_per_s"] * factor)
    table = finish([*bench, "3M", "--shared"]).stdout.splitlines()
    assert table[1].split() == ["#", "size", "count", "time", "algbw", "busbw", "#wrong"]
    assert table[3].split()[::5] == [str(3 << 20), "0"]
