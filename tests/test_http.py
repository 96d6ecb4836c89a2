"""The HTTP door, and garbage on the sockets."""

import fcntl
import http.client
import io
import json
import os
import random
import shutil
import socket
import subprocess

import numpy as np
import paceline
import pytest
from jobs import ROOT, gather_outside, on_ranks
from numpy.testing import assert_array_equal

NPY, RAW = {"Content-Type": "application/x-npy"}, {"Content-Type": "application/octet-stream"}


def connect(path=None):
    unix = socket.socket(socket.AF_UNIX)
    unix.connect(path or os.environ["PACELINE_SOCKET"])
    return unix


def request(method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("paceline")
    with connect() as connection.sock:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
    return response


def post(call, body=None, headers=None, group="world"):
    return request("POST", f"/v1/groups/{group}/{call}", body, headers)


def value(response):
    assert response.status == 200, response.body
    kind = response.getheader("Content-Type")
    return np.load(io.BytesIO(response.body)) if "npy" in kind else json.loads(response.body)


def problem(response, status):
    assert (response.status, response.getheader("Content-Type")) == (
        status,
        "application/problem+json",
    ), response.body
    return json.loads(response.body)


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@on_ranks((3, 2))
def test_curl_meets_python_in_one_call(comm):
    if comm.rank % 3:
        assert comm.allreduce(np.array([1.0, 2, 3])).tolist() == [6, 12, 18]
    else:
        line = """curl --unix-socket "$PACELINE_SOCKET" -d '[1, 2, 3]' 'http://paceline/v1/groups/world/allreduce?op=sum'"""
        assert json.loads(subprocess.check_output(line, shell=True)) == [6, 12, 18]


@on_ranks((2, 2), flags=["--group", "data=:2"])
def test_every_call_works_over_http(comm):
    rank = comm.rank
    me = value(request("GET", "/v1/self"))
    assert me == {
        "rank": rank,
        "size": 4,
        "local_rank": rank % 2,
        "pod": rank // 2,
        "epoch": 1,
        "groups": {"world": {"rank": rank, "size": 4}, "data": {"rank": rank // 2, "size": 2}},
    }
    assert value(post("allreduce?op=MAX&dtype=I32", f"[[{rank}], [0]]")) == [[3], [0]]
    assert value(post("allgather?dtype=uint8", json.dumps([rank] * rank))) == [1, 2, 2, 3, 3, 3]
    assert value(post("broadcast?root=3", "2.5" if rank == 3 else [None, "null", "0"][rank])) == 2.5
    for call, whole in [("reduce?op=max&root=1", [3]), ("gather?root=1", [0, 1, 2, 3])]:
        reply = post(call, f"[{rank}]")
        assert value(reply) == whole if rank == 1 else reply.status == 204
    assert (
        value(post("reduce-scatter?reproducible=true", "[1, 2, 3]")) == [[4], [8], [12], []][rank]
    )
    assert value(post("allreduce?compress=bf16", "[1.5]", group="data")) == [3]
    assert (
        value(post("scatter?root=2", "[5, 6, 7, 8, 9]" if rank == 2 else None))
        == [[5, 6], [7], [8], [9]][rank]
    )
    assert (
        value(post("alltoall?counts=2,0,0,1", f"[{rank}, 8, 9]"))
        == [[0, 8, 1, 8, 2, 8, 3, 8], [], [], [9] * 4][rank]
    )
    whole = np.arange(400_000.0).reshape(400, 1000)
    shard = npy(np.array_split(whole, 4)[rank])
    assert_array_equal(
        value(post("redistribute?from_axis=0&to_axis=-1", shard, NPY)), np.hsplit(whole, 4)[rank]
    )
    assert_array_equal(
        value(post("reshape?shape=10,-1", shard, NPY)),
        np.array_split(whole.reshape(10, -1), 4)[rank],
    )
    assert_array_equal(
        value(post(f"sendrecv?dst={3 - rank}&src={3 - rank}", shard, NPY)),
        np.split(whole, 4)[3 - rank],
    )
    assert post("barrier?label=a%20b&timeout=60").status == 204

    assert post(f"send?dst={3 - rank}&tag=5&dtype=bool", "[true, 0]").status == 204
    reply = post("recv?tag=5")
    assert (value(reply), reply.getheader("Paceline-Sender")) == ([True, False], str(3 - rank))

    if rank == 0:
        assert post("split").status == 204
    else:
        group = value(post(f"split?color=1&key={-rank}"))
        assert (group["rank"], group["size"]) == (3 - rank, 3)
        assert value(post("allgather", str(rank), group=group["id"])) == [3, 2, 1]
        assert post("close", group=group["id"]).status == 204
        assert "no such communicator" in problem(post("barrier", group=group["id"]), 400)["detail"]
    assert value(post("regroup")) == {**me, "epoch": 2}


@on_ranks((1, 1))
def test_json_keeps_values_exact_however_it_is_saved(comm):
    import ml_dtypes

    assert value(post("allreduce?dtype=uint64", f"[{2**64 - 1}, 1e3]")) == [2**64 - 1, 1000]
    assert value(post("allreduce?dtype=int64", f"[{-(2**63) + 1}]")) == [-(2**63) + 1]
    special = ["NaN", "Infinity", "-Infinity", 0.1, 5e-324, 1.7976931348623157e308]
    assert value(post("allreduce", json.dumps(special))) == special
    for dtype in map(np.dtype, [np.float16, ml_dtypes.bfloat16, np.float32]):
        assert value(post(f"allreduce?dtype={dtype.name}", "[0.1]")) == [float(dtype.type(0.1))]
    assert value(post("allreduce", "\ufeff[[1,\r\n2]]\r\n".encode())) == [[1, 2]]
    assert value(post("allreduce", iter([b"[1,", b"2]"]))) == [1, 2]
    for shape in (0,), (2, 0), (1, 2, 0), (1, 1, 1), (3, 1, 2), (7, 11, 1000):
        nested = np.arange(np.prod(shape)).reshape(shape).tolist()
        assert value(post("allreduce", json.dumps(nested))) == nested


@on_ranks((2, 1))
def test_npy_and_raw_bodies_meet_library_calls(comm):
    import ml_dtypes  # It takes a second, and every rank imports this file.

    x = np.arange(600_000, dtype=np.float32).reshape(200, 30, 100)
    record = np.array([(1, [2.5, 3], "é")], [("id", "i2"), ("at", "f8", (2,)), ("name", "U3")])
    variants = [npy(x), npy(np.asfortranarray(x), (2, 0)), npy(x.astype(">f4"), (3, 0))]
    if comm.rank == 0:
        for _ in range(len(variants) + 1):
            assert_array_equal(comm.allreduce(x), 2 * x)
        assert comm.allreduce(np.ones(2, ml_dtypes.bfloat16)).tolist() == [2, 2]
        assert_array_equal(comm.allgather(record), np.concatenate([record] * 2))
        comm.send(np.array([1j]), 1)
        return
    for body in variants:
        assert_array_equal(value(post("allreduce", body, NPY)), 2 * x, strict=True)
    reply = post("allreduce?dtype=f32&shape=200,30,100", x.tobytes(), RAW)
    assert (reply.body, reply.getheader("Paceline-Shape")) == ((2 * x).tobytes(), "200,30,100")
    halves = value(post("allreduce?dtype=bf16", npy(np.ones(2, ml_dtypes.bfloat16)), NPY))
    assert halves.view(ml_dtypes.bfloat16).tolist() == [2, 2]
    swapped = npy(record.astype(record.dtype.newbyteorder(">")))
    assert_array_equal(
        value(post("allgather", swapped, NPY)), np.concatenate([record] * 2), strict=True
    )
    assert value(post("recv?src=0")).tolist() == [1j]


@on_ranks((1, 1))
def test_bad_requests_name_the_cause_and_the_choices(comm):
    huge = npy(np.zeros((0, 1))).replace(
        b"(0, 1), }" + b" " * 30, b"(4294967296, 4294967296), }".ljust(39)
    )
    cases = [
        ("allreduce?op=total", "[1]", None, "the operators are sum, prod"),
        ("allreduce?dtype=float", "[1]", None, "the types are bool, int8"),
        ("allreduce?op=band", "[1]", None, "float64 takes sum"),
        ("allreduce?opp=sum", "[1]", None, "allreduce takes op, dtype"),
        ("allreduce?op=sum&op=max", "[1]", None, "given twice"),
        ("allreduce?timeout=soon", "[1]", None, "timeout must be a number of seconds"),
        ("allreduse", "[1]", None, "the calls are allreduce, reduce, reduce-scatter"),
        ("broadcast?root=1", "[1]", None, "root must be a rank from 0 to 0"),
        ("send", "[1]", None, "needs the parameter dst"),
        ("sendrecv?dst=0", "[1]", None, "needs the parameter src"),
        ("alltoall?counts=2", "[1]", None, "counts add up to 2"),
        ("alltoall?counts=-1", "[1]", None, "counts must be lengths"),
        ("redistribute?from_axis=1&to_axis=0", "[1]", None, "from_axis is 1"),
        ("reduce?reproducible=maybe", "[1]", None, "true or false"),
        ("barrier", "[1]", None, "takes no body"),
        ("allreduce", "", None, "not JSON"),
        ("allreduce", "[1] [2]", None, "not JSON"),
        ("allreduce", npy(np.ones(1)), None, "application/x-npy"),
        ("allreduce", '{"x": 1}', None, "expected a list"),
        ("allreduce", '["1"]', None, "expected a list"),
        ("allreduce", "[[1], [2, 3]]", None, "ragged"),
        ("allreduce", "[1, [2]]", None, "ragged"),
        ("allreduce", "[[], 1]", None, "ragged"),
        ("allreduce", "[[[]], [1]]", None, "ragged"),
        ("allreduce", "[" * 100_000, None, "more than 64 axes"),
        ("allreduce?dtype=int8", "[128]", None, "128 does not fit int8"),
        ("allreduce?dtype=uint64", f"[{2**64}]", None, "does not fit uint64"),
        ("allreduce?dtype=int32", "[1.5]", None, "1.5 does not fit int32"),
        ("allreduce?dtype=float16", "[70000]", None, "70000 does not fit float16"),
        ("allreduce?dtype=complex64", "[1]", None, "JSON has no complex numbers"),
        ("allreduce", b"1234", RAW, "needs the parameter dtype"),
        ("allreduce?dtype=f32", b"12345", RAW, "has 5 bytes"),
        ("allreduce?dtype=uint8&shape=2,3", b"12345", RAW, "does not fill uint8[2, 3]"),
        ("allreduce", b"[1]", NPY, "magic bytes"),
        ("allreduce", npy(np.ones(3))[:-1], NPY, "takes 24 bytes, and it has 23"),
        ("allreduce", npy(np.array([None])), NPY, "pickled"),
        ("allreduce", huge, NPY, "larger than the limit"),
        ("allreduce?dtype=f32", npy(np.ones(3)), NPY, "holds float64, but dtype says float32"),
    ]
    for call, body, headers, text in cases:
        answer = problem(post(call, body, headers), 400)
        assert text in answer["detail"] and answer["ranks"] == [], (call, answer)
    assert "the job's groups are world" in problem(post("barrier", group="everyone"), 400)["detail"]
    assert (
        "256 MiB"
        in problem(post("allreduce", None, {"Content-Length": str(1 << 40)}), 413)["detail"]
    )
    problem(request("GET", "/v1/groups/world/allreduce"), 405)
    problem(request("GET", "/v2"), 404)
    for offer, advice in [
        ("x/9", "needs Upgrade: paceline-session/3"),
        ("paceline-session/1", "upgrade the client library"),
        ("paceline-session/1, Paceline-Session/9", "upgrade the sidecar"),
    ]:
        answer = problem(request("GET", "/v1/session", None, {"Upgrade": offer}), 426)
        assert advice in answer["detail"]
    both = {"Connection": "upgrade", "Upgrade": "paceline-session/9, paceline-session/2"}
    assert request("GET", "/v1/session", None, both).getheader("Upgrade") == "paceline-session/2"
    assert value(post("allreduce", "[1]")) == [1]


@on_ranks((1, 1))
def test_the_openapi_document_is_valid_current_and_names_only_real_routes(comm):
    import openapi_spec_validator

    document = value(request("GET", "/openapi.json"))
    openapi_spec_validator.validate(document)
    assert document == json.loads((ROOT / "docs/openapi.json").read_text()), "run `make openapi`"
    calls = problem(post("unknown"), 400)["detail"].split("the calls are ")[1].split(", ")
    python_only = {"allreduce_many", "reduce_scatter_many", "allgather_many", "group", "empty"}
    python_only.add("zone")  # An attribute, and no call.
    public = {name for name in vars(paceline.Communicator) if not name.startswith("_")}
    assert {call.replace("-", "_") for call in calls} == public - python_only
    others = {"/v1/self", "/v1/session", "/openapi.json", "/v1/status", "/v1/trace", "/metrics"}
    assert set(document["paths"]) == others | {f"/v1/groups/{{group}}/{call}" for call in calls}
    for path, methods in document["paths"].items():
        for method in methods:
            status = request(method.upper(), path.replace("{group}", "world") + "?unknown=1").status
            assert status not in (404, 405), path


@on_ranks((3, 1))
def test_verdicts_have_their_own_statuses(comm):
    group = value(post("split?color=0"))["id"]
    assert problem(post("allreduce", "[1, 2]" if comm.rank == 1 else "[1]", group=group), 409)[
        "ranks"
    ] == [1]

    group = value(post("split?color=0"))["id"]
    call = "recv?src=2&timeout=0.2" if comm.rank == 0 else "recv?src=0"
    assert problem(post(call, group=group), 504)["ranks"] == [2]

    gather_outside(comm)
    if comm.rank == 1:
        with connect() as unix:
            unix.sendall(
                b"POST /v1/groups/world/send?dst=0&dtype=uint8 HTTP/1.1\r\n"
                b"Content-Length: 100000\r\n"
            )
            unix.sendall(b"Content-Type: application/octet-stream\r\n\r\n" + bytes(100_000))
            # The call has reached the engine once a later one, behind it, has been answered.
            for _ in range(100):
                request("GET", "/v1/self")
    assert problem(post("recv?src=2&tag=1"), 502)["ranks"] == [1]


@on_ranks((2, 1))
def test_garbage_closes_its_own_connection_and_nothing_else(comm):
    rng = random.Random(comm.rank)
    folder = os.path.dirname(os.environ["PACELINE_SOCKET"])
    upgrade = (
        b"GET /v1/session HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: paceline-session/2\r\n\r\n"
    )

    def expect_hang_up(unix):
        unix.settimeout(60)
        try:
            while unix.recv(4096):
                pass
        except ConnectionResetError:
            pass

    pending = comm.allreduce(np.ones(1 << 20), async_op=True)
    for path in (None, f"{folder}/launcher.sock"):
        with connect(path) as unix:
            unix.sendall(rng.randbytes(5000) + b"\r\n\r\n")
            expect_hang_up(unix)
    for size, seals in [(4096, 7), (4460544, 0), (4460544, 7)]:
        memfd = os.memfd_create("garbage", os.MFD_ALLOW_SEALING)
        os.write(memfd, rng.randbytes(size))
        fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, seals)
        with connect() as unix:
            unix.sendall(upgrade)
            assert b" 101 " in unix.recv(4096)
            socket.send_fds(unix, [b"\0"], [memfd])
            expect_hang_up(unix)
    assert pending.wait().min() == 2

    idle = [connect() for _ in range(300)]
    with pytest.raises(paceline.Error, match="256 open connections"):
        paceline.connect()
    for unix in idle:
        unix.close()
    assert comm.allreduce(1) == 2


@on_ranks((2, 1))
def test_agree_save_and_load_meet_the_library(comm):
    if comm.rank:
        assert comm.agree(True) is False
    else:
        assert value(post("agree?flag=False")) == {"agreed": False, "joiners": 0}
    assert post("load?key=a+b").status == 204
    assert post("save?key=a+b&dtype=int16", f"[[1, {comm.rank}]]").status == 204
    assert_array_equal(comm.load("a b"), np.array([[1, comm.rank]], np.int16), strict=True)
    comm.save("a b", np.arange(100_000))
    assert value(post("load?key=a%20b")) == list(range(100_000))
    assert "key" in problem(post("save", "[1]"), 400)["detail"]
