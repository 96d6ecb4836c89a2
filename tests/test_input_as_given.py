"""Bodies and variables as tools and templates really leave them."""

import gzip
import os

import numpy as np
import paceline
import pytest
from jobs import PACELINE, finish, on_ranks
from test_http import RAW, npy, post, problem, value


@on_ranks((2, 1))
def test_a_body_that_is_not_the_bare_array_is_refused(comm):
    x = np.arange(8, dtype=np.uint8)
    for encoding in "gzip", "GZIP", "identity, br":
        headers = {**RAW, "Content-Encoding": encoding}
        refusal = problem(post("allreduce?dtype=uint8", gzip.compress(x), headers), 400)
        assert "Content-Encoding" in refusal["detail"]
    packed = gzip.compress(x)
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed)
    headers = {**RAW, "Transfer-Encoding": "gzip, chunked"}
    refusal = problem(post("allreduce?dtype=uint8", chunked, headers), 400)
    assert "Transfer-Encoding" in refusal["detail"]
    for call, array in ("allreduce", x), ("allreduce", x / 1), ("allgather", x / 1):
        refusal = problem(post(f"{call}?dtype={array.dtype}", npy(array), RAW), 400)
        assert "application/x-npy" in refusal["detail"]

    assert value(post("allreduce", "[1, 2]", {"Content-Encoding": "Identity"})) == [2, 4]
    assert post("broadcast?dtype=uint8", npy(x), RAW).body == npy(x), "a file may travel as bytes"


@on_ranks((1, 1))
def test_a_type_that_numpy_and_rust_read_differently_is_refused(comm):
    for name in "i8", "u8":
        body = np.array([200], name).tobytes()
        assert "ambiguous" in problem(post(f"allreduce?dtype={name}", body, RAW), 400)["detail"]
        with pytest.raises(paceline.UsageError, match="ambiguous"):
            comm.empty(1, name)


@pytest.mark.parametrize("level", ["WARNING", "warn ", "Critical", ""])
def test_an_empty_variable_is_unset_and_a_level_has_its_usual_names(level):
    names = "TRANSPORT", "INTERFACE", "CHECK_FINITE", "JOB"
    variables = {**os.environ, **{f"PACELINE_{name}": "" for name in names}, "PACELINE_LOG": level}
    job = finish([PACELINE, "run", "-n", "2", "--", "echo", "ran"], env=variables)
    assert (job.returncode, job.stdout) == (0, "ran\nran\n"), job.stderr
