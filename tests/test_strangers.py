"""Bytes that follow no protocol, on a job's own ports and in a client's own shared memory."""

import contextlib
import ctypes
import random
import re
import socket
import ssl
from pathlib import Path

import faults
import numpy as np
import paceline
import pytest
from jobs import check, gather_outside, needs_namespaces, run
from test_http import RAW, connect, post, problem, request, value


def peak_mib():
    status = Path(f"/proc/{faults.sidecar_pid()}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def listeners(pid, protocol):
    """In the network namespace of that process, which holds nothing but this job."""
    for line in Path(f"/proc/{pid}/net/{protocol}").read_text().splitlines()[1:]:
        _, local, _, state, *_ = line.split()
        if protocol == "udp" or state == "0A":
            address, port = (int(part, 16) for part in local.split(":"))
            yield socket.inet_ntoa(address.to_bytes(4, "little")), port


def knock(address, data, tls=None):
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=5) as plain:
        (tls.wrap_socket(plain) if tls else plain).sendall(data)


def visited(comm, udp_ports, tcp_ports):
    rng, x = random.Random(comm.rank), np.arange(1_000_000)
    pending = comm.allreduce(x, async_op=True)
    udp = list(listeners("self", "udp"))
    tcp = [*listeners("self", "tcp"), *listeners(faults.run_pid(), "tcp")]
    assert (len(udp), len(tcp)) == (udp_ports, tcp_ports)
    with socket.socket(type=socket.SOCK_DGRAM) as stranger:
        initial = b"\xc3\0\0\0\x01\x08" + bytes(8) + b"\0\0\x44\x9e"
        for start in [initial, initial[:5], b"\xc3", b"\x43", b""] * 1000:
            for address in udp:
                stranger.sendto(start + rng.randbytes(rng.choice([0, 20, 1182])), address)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    for address in tcp:
        for start in [b"", b"\x16\x03\x01", b"GET /metrics HTTP/1.1\r\n", b"PACELN"] * 20:
            knock(address, start + rng.randbytes(rng.choice([0, 5, 70_000])))
        knock(address, b'{"version": 3, "token": "", "ports": [1]}\n', tls)
    idle = [socket.create_connection(address) for address in tcp for _ in range(40)]
    np.testing.assert_array_equal(pending.wait(), 2 * x)
    assert comm.regroup().allreduce(1) == 2 and peak_mib() < 150
    for connection in idle:
        connection.close()


@needs_namespaces
@pytest.mark.parametrize(("transport", "ports"), [("quic", (1, 2)), ("tcp", (0, 3))])
def test_strangers_disturb_neither_sidecars_nor_the_coordinator(transport, ports):
    flags = [f"--transport={transport}", "--lanes=1", "--metrics-port=7701"]
    check(run(visited, 2, flags=flags, arguments=ports, mtu=1500), range(2))


def scribbles(comm):
    """Rank 1 overwrites its session in mid-call, and then goes on over HTTP."""
    x, rng = np.ones(4_000_000), random.Random(0)
    gather_outside(comm)
    if comm.rank == 0:
        with pytest.raises(paceline.PeerLostError, match=r"rank 1 .* hung up in"):
            while True:
                comm.allreduce(x)
    else:
        [mapping] = re.findall(r"(\w+)-(\w+) .*memfd:", Path("/proc/self/maps").read_text())
        start, end = (int(address, 16) for address in mapping)
        noise = rng.randbytes(end - start)
        pending = [comm.allreduce(x, async_op=True) for _ in range(50)]
        pending[0].wait()
        ctypes.memmove(start, noise, len(noise))
        with pytest.raises(paceline.Error):
            for handle in pending:
                handle.wait()
    assert value(post("regroup"))["epoch"] == 2
    assert value(post("allreduce", "[1]")) == [2]


def test_a_client_that_rewrites_its_shared_memory_ends_only_its_session():
    check(run(scribbles, 2), range(2))


def floods(comm):
    chunk = b"1," * (1 << 19)
    with connect() as unix:
        unix.sendall(
            b"POST /v1/groups/world/allreduce HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                unix.sendall(b"100000\r\n" + chunk + b"\r\n")
        assert b" 413 " in (answer := unix.recv(4096)) and b"256 MiB as JSON" in answer
    assert peak_mib() < 700
    assert "1024 bytes" in problem(post(f"barrier?label={'a' * 1025}"), 413)["detail"]
    assert request("GET", "/v1/self").status == 200


def test_an_endless_body_is_refused_at_the_limit():
    check(run(floods, 1), [0])


def reads_slowly(comm):
    # As JSON this is 480 MB, of which the sidecar may hold only what is being sent.
    assert post("save?key=a&dtype=bool", bytes(80_000_000), RAW).status == 204
    before = peak_mib()
    with connect() as unix:
        unix.sendall(b"POST /v1/groups/world/load?key=a HTTP/1.1\r\n\r\n")
        assert b" 200 " in unix.recv(4096)
        assert peak_mib() < before + 150


def test_a_long_json_reply_is_made_as_it_is_read():
    check(run(reads_slowly, 1), [0])
