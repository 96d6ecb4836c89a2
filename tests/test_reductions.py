"""Every type and operator against NumPy."""

import warnings

import ml_dtypes
import numpy as np
import paceline
import pytest
from jobs import on_ranks

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
TYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
REFUSED = {
    **{op: [] for op in ("sum", "prod", "land", "lor", "local")},
    **{op: COMPLEX for op in ("min", "max")},
    **{op: FLOATS + COMPLEX for op in ("band", "bor", "bxor")},
    "mean": ["bool", *INTEGERS],
    "sum_squares": ["bool", *COMPLEX],
}
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
LENGTHS = [0, 1, 5, 100_003]


def inputs(name, ranks, length):
    """One row for each rank: any bit pattern, the type's extremes, and ordinary values."""
    rng, dtype, shape = np.random.default_rng(length), np.dtype(name), (ranks, length)
    if name == "bool":
        return rng.random(shape) < 0.5
    if name in COMPLEX:
        return inputs(f"float{4 * dtype.itemsize}", ranks, 2 * length).view(dtype)
    if name in INTEGERS:
        info = np.iinfo(dtype)
        extremes = [0, 1, info.min, info.min + 1, info.max - 1, info.max]
    else:
        info = ml_dtypes.finfo(dtype)
        extremes = [
            0,
            -0.0,
            1,
            np.nan,
            np.inf,
            -np.inf,
            info.max,
            info.min,
            info.smallest_subnormal,
        ]
    kinds = [
        rng.integers(0, 256, (ranks, length * dtype.itemsize), np.uint8).view(dtype),
        rng.choice(np.array(extremes, dtype), shape),
        np.abs(rng.normal(0, 3, shape)).astype(dtype) * rng.choice([1, -1], shape).astype(dtype),
    ]
    kind = rng.integers(0, 3, length)
    return np.where(kind == 0, kinds[0], np.where(kind == 1, kinds[1], kinds[2]))


def expected(op, rows):
    if op in ("land", "lor"):
        return (np.all if op == "land" else np.any)(rows != 0, axis=0).astype(rows.dtype)
    if op == "sum_squares":
        return expected("sum", rows * rows)
    if op == "mean":
        wide = rows.astype(np.float64).astype(np.longdouble)
        return (wide.sum(axis=0) / len(rows)).astype(np.float64).astype(rows.dtype)
    result = rows[0]
    for row in rows[1:]:
        result = UFUNCS[op](result, row)
    return result


def parts(array):
    """Complex numbers as pairs of floats."""
    return array.view(array.real.dtype) if array.dtype.name in COMPLEX else array


def assert_rounds_to(result, op, rows):
    """With three ranks the order of rounding is free, so one of the three orders must fit."""
    complex_product = op == "prod" and rows.dtype.name in COMPLEX
    if not complex_product:
        result, rows = parts(result), parts(rows)
    info, wide = ml_dtypes.finfo(rows.dtype), np.clongdouble if complex_product else np.float64
    got, size = result.astype(wide), np.abs(rows.astype(wide)).astype(np.longdouble)
    fits = np.zeros(len(got), bool)
    for first in range(len(rows)):
        want = expected(op, np.roll(rows, first, axis=0)).astype(wide)
        # Products and sums have NumPy's exact bits. Only a mean, and a complex product (where
        # NumPy may fuse a multiply and an add), are allowed to round another way.
        scale = size.sum(axis=0) if op == "mean" else size.prod(axis=0) if complex_product else 0
        slack = 4 * (float(info.eps) * scale + float(info.smallest_subnormal) * (op == "mean"))
        fits |= (got == want) | (np.isnan(got) & np.isnan(want))
        fits |= np.isfinite(want) & np.isfinite(got) & (np.abs(got - want) <= slack)
        if complex_product:
            # Past the range, whether a part is infinite or NaN depends on that fusing too.
            fits |= ~np.isfinite(got) & ~np.isfinite(want)
            fits |= np.abs(got - want) <= 4 * float(info.smallest_subnormal) * (
                1 + size.max(axis=0)
            )
    wrong = np.flatnonzero(~fits)[:3]
    assert not len(wrong), f"{op} of {rows[:, wrong].T} gave {result[wrong]}"


@on_ranks((3, 1), (1, 3), (2, 1), (1, 1))
def test_every_type_and_operator_agrees_with_numpy(comm):
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in TYPES:
        for length in LENGTHS:
            rows = inputs(name, comm.size, length)
            for index, (op, refused) in enumerate(REFUSED.items()):
                if name in refused:
                    with pytest.raises(
                        paceline.UsageError, match=f"{op} is not defined for {name}"
                    ):
                        comm.allreduce(rows[comm.rank], op)
                    continue
                result = comm.allreduce(rows[comm.rank], op)
                assert (result.dtype, result.shape) == (rows.dtype, (length,))
                if op == "local":
                    assert result.tobytes() == rows[comm.rank].tobytes()
                    continue
                assert comm.allgather(result).tobytes() == result.tobytes() * comm.size
                if index % comm.size != comm.rank:
                    continue
                if name in FLOATS + COMPLEX and op not in ("land", "lor"):
                    assert_rounds_to(result, op, rows)
                else:
                    np.testing.assert_array_equal(result, expected(op, rows), f"{op} of {name}")


@on_ranks((3, 2), (5, 1))
def test_each_algorithm_gives_exact_sums_and_means_around_its_limits(comm):
    limits = [32 << 10, 64 << 10, 256 << 10, 3 << 18, 5 << 18, 6 << 20, 10 << 20]
    for length in [limit // 4 + offset for limit in limits for offset in (-1, 0, 1)]:
        base = np.arange(length, dtype=np.float32) % 1021
        total = base * comm.size + sum(range(comm.size))
        np.testing.assert_array_equal(comm.allreduce(base + comm.rank), total)
        np.testing.assert_array_equal(comm.allreduce(base + comm.rank, "mean"), total / comm.size)


@on_ranks((4, 1), (2, 2))
def test_a_nan_on_any_rank_reaches_min_and_max(comm):
    for length in (4, 400_000):
        x = np.full(length, comm.rank, np.float32)
        x[comm.rank :: comm.size] = np.nan
        assert np.isnan(comm.allreduce(x, "max")).all()
        assert np.isnan(comm.allreduce(x, "min")).all()


@on_ranks((4, 1), (3, 2))
def test_the_mean_of_large_and_tiny_float16_values_is_that_value(comm):
    for value in (30000, 65504, 6e-8):
        for length in (3, 300_000):
            x = np.full(length, value, np.float16)
            np.testing.assert_array_equal(comm.allreduce(x, "mean"), x)


@on_ranks((2, 1))
def test_names_ignore_case_and_have_aliases(comm):
    x = np.array([comm.rank], np.float32)
    assert comm.allreduce(x, "AVG" if comm.rank else " Mean") == 0.5
    assert comm.empty(1, "BF16").dtype == ml_dtypes.bfloat16
    assert comm.empty(1, "i64").dtype == np.int64
