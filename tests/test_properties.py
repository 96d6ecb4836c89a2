"""Every call against NumPy, on random cases.

All ranks draw a case from one seed, so each knows the others' inputs and can work out its own
result. How a rank makes the call (its arrays' layouts, `out`, `async_op`) it draws alone.
"""

import contextlib
import functools
import math

import ml_dtypes
import numpy as np
import paceline
import pytest
from jobs import on_ranks
from test_reductions import COMPLEX, INTEGERS, REFUSED, TYPES, expected

SEED = 0
KIB = 1024
CHUNKS = [64 * KIB, 128 * KIB, 256 * KIB]
ROWS = [(), (), (), (), (), (), (1,), (3,), (2, 5), (4, 1, 2), (5003,)]
LAYOUTS = ["plain", "plain", "offset", "strided", "reversed", "transposed"]
FILLER = 0xA5
# Inputs to reductions repeat, to be cheap. A prime period divides no chunk, so a shift still shows.
PERIOD = 1021


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


@functools.cache
def noise():
    """Random bytes, enough for the largest array."""
    return np.random.PCG64(SEED).random_raw(3 << 20).view(np.uint8)


def repeat(values, shape):
    count = math.prod(shape)
    return np.tile(values, count // PERIOD + 1)[:count].reshape(shape)


def split(array, lengths, axis=0):
    return np.split(array, np.cumsum(lengths)[:-1], axis)


def assert_same(got, want, bits=True):
    assert type(got) is np.ndarray, f"got {got!r}"
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"got {got.dtype} {got.shape}"
    if got.tobytes() == want.tobytes():
        return
    got, want = got.flatten(), want.flatten()
    if bits:
        wrong = np.unique(np.flatnonzero(got.view(np.uint8) != want.view(np.uint8)) // got.itemsize)
    else:
        wrong = np.flatnonzero(got != want)
    first = wrong[:5]
    assert not len(wrong), f"{len(wrong)} are wrong: {first} hold {got[first]}, not {want[first]}"


class Case:
    """One call. `rng` gives all ranks the same numbers, and `own` gives each its own."""

    def __init__(self, comm, seed):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.rng = np.random.default_rng([*seed, 0])
        self.own = np.random.default_rng([*seed, 1 + comm.rank])
        self.notes, self.inputs, self.outputs = [], [], []

    def note(self, name, value):
        self.notes.append(f"{name}={value}")
        return value

    def block(self, array, axis=0):
        return np.array_split(array, self.size, axis)[self.rank]

    def root(self):
        return self.note("root", int(self.rng.integers(self.size)))

    def dtype(self, choices=(*TYPES, "S3")):
        return self.note("dtype", np.dtype(pick(self.rng, choices)))

    def row(self):
        """The shape of one row."""
        return (2, 0) if self.rng.random() < 0.03 else pick(self.rng, ROWS)

    def length(self, dtype, row, large=True):
        """A number of rows: next to none, or within one of a size at which the method changes."""
        limits = [32 * KIB // self.size, 32 * KIB, 64 * KIB, *CHUNKS]
        if large:
            limits += [chunk * self.size for chunk in CHUNKS]
        chance = self.rng.random()
        if chance < 0.25:
            return pick(self.rng, [0, 1, int(self.rng.integers(self.size)), self.size + 1])
        if large and chance > 0.99:
            limits = [chunk * 8 * self.size for chunk in CHUNKS]
        rows = pick(self.rng, limits) // (dtype.itemsize * max(math.prod(row), 1))
        return max(rows + pick(self.rng, [-1, 0, 1]), 0)

    def shape(self, dtype, scalar=False, large=True):
        if scalar and self.rng.random() < 0.05:
            return self.note("shape", ())
        row = self.row()
        return self.note("shape", (self.length(dtype, row, large), *row))

    def cut(self, total):
        """A length for each rank: even, uneven, or with many of them 0."""
        cuts = self.rng.integers(0, total + 1, self.size - 1)
        even = np.arange(1, self.size) * total // self.size
        few = self.rng.choice([0, total // 3, total], self.size - 1)
        return np.diff([0, *sorted(pick(self.rng, [cuts, cuts, even, few])), total]).tolist()

    def lengths(self, dtype, row, large=True):
        """A length for each rank. Either their total is near a limit, or each of them is."""
        if self.rng.random() < 0.6:
            return self.note("lengths", self.cut(self.length(dtype, row, large)))
        return self.note("lengths", [self.length(dtype, row, False) for _ in range(self.size)])

    def array(self, dtype, shape):
        """Any bit patterns, for the calls that only move them."""
        start = 16 * self.rng.integers(1 << 16)
        data = noise()[start : start + math.prod(shape) * dtype.itemsize]
        return (data & 1 if dtype.kind == "b" else data).view(dtype).reshape(shape)

    def shards(self, large=True):
        """An array for each rank, and all of them joined."""
        dtype, row = self.dtype(), self.note("row", self.row())
        if self.rng.random() < 0.05:
            whole = self.array(dtype, (self.size,))
            return self.note("0-d", [whole[rank, ...] for rank in range(self.size)]), whole
        shards = [self.array(dtype, (rows, *row)) for rows in self.lengths(dtype, row, large)]
        return shards, np.concatenate(shards)

    def operator(self):
        op = self.note("op", pick(self.rng, ["sum", "sum", "sum", *REFUSED]))
        return op, self.note("options", {"reproducible": True} if self.rng.random() < 0.3 else {})

    def reduction(self, op, scalar=False, large=True):
        """This rank's input and the result. Floats are small integers: no order rounds them."""
        dtype = self.dtype([name for name in TYPES if name not in REFUSED[op]])
        shape, periods = self.shape(dtype, scalar, large), (self.size, PERIOD)
        if dtype.name in INTEGERS:
            rows = self.array(dtype, periods)
        else:
            parts = self.rng.integers(-2, 3, (2, *periods))
            if op == "mean":
                parts[:, -1] -= parts.sum(axis=1) % self.size
            exact = parts[0] + 1j * parts[1] if dtype.name in COMPLEX else parts[0]
            rows = exact.astype(dtype)
        if op in ("land", "lor") or dtype.kind == "b":
            rows = np.where(self.rng.random(periods) < self.rng.random(PERIOD), 0, rows)
            rows = rows.astype(dtype)
        if op == "mean":
            result = np.round(exact.mean(axis=0)).astype(dtype)
        else:
            result = rows[self.rank] if op == "local" else expected(op, rows)
        return repeat(rows[self.rank], shape), repeat(result, shape)

    def allocate(self, name, like):
        """An array in a random layout, and the memory that it is a view of."""
        layout = pick(self.own, LAYOUTS if like.ndim else ["plain", "offset"])
        shared, axis = self.own.random() < 0.3, int(self.own.integers(max(like.ndim, 1)))
        self.note(name, f"{layout}{' shared' * shared} (axis {axis})")
        shape, index = list(like.shape), [slice(None)] * like.ndim
        if layout == "strided":
            shape[axis], index[axis] = 2 * shape[axis], slice(1, None, 2)
        elif layout == "reversed":
            index[axis] = slice(None, None, -1)
        elif layout == "transposed":
            shape.reverse()
        margin = like.itemsize * (layout == "offset")
        size = math.prod(shape) * like.itemsize + 2 * margin
        memory = (self.comm.empty if shared else np.empty)(size, np.uint8)
        memory.fill(FILLER)
        view = np.ndarray(shape, like.dtype, memory, margin)[(*index, ...)]
        return view.T if layout == "transposed" else view, memory

    def input(self, values):
        """An array of these values that the call must not change."""
        x, _ = self.allocate("x", values)
        x[...] = values
        self.inputs.append((x, values))
        return x

    def output(self, like):
        """An array around which the call must change nothing."""
        self.outputs.append(self.allocate("out", like))
        return self.outputs[-1][0]

    def in_place(self, values):
        x = self.output(values)
        x[...] = values
        return x

    def maybe_output(self, want):
        if want is None or self.own.random() < 0.5:
            return None
        return list(map(self.output, want)) if isinstance(want, list) else self.output(want)

    def call(self, name, *arguments, **options):
        method = getattr(self.comm, name)
        if not self.note("async_op", self.own.random() < 0.3):
            return method(*arguments, **options)
        handle = method(*arguments, **options, async_op=True)
        result = handle.wait()
        assert handle.done()
        return result

    def check(self, want, name, *arguments, out=..., **options):
        """Makes the call, with or without `out` unless that is given, and compares the result."""
        out = self.maybe_output(want) if out is ... else out
        got = self.call(name, *arguments, out=out, **options)
        if want is None:
            assert got is None
            return
        if not isinstance(want, list):
            got, want, out = [got], [want], None if out is None else [out]
        assert isinstance(got, list) and len(got) == len(want)
        for index, array in enumerate(got):
            assert out is None or array is out[index], "the result is not out"
            # In a complex product, the sign of a zero depends on the order.
            assert_same(array, want[index], bits="reduce" not in name)

    def check_memory(self):
        for x, values in self.inputs:
            assert x.tobytes() == values.tobytes(), "an input changed"
        for out, memory in self.outputs:
            out[...] = np.full(out.itemsize, FILLER, np.uint8).view(out.dtype).reshape(())
            assert (memory == FILLER).all(), "memory around an output changed"


def allreduce(case):
    op, options = case.operator()
    values, want = case.reduction(op, scalar=True)
    if case.note("in place", case.own.random() < 0.3):
        x = case.in_place(values)
        case.check(want, "allreduce", x, op, out=x, **options)
    else:
        case.check(want, "allreduce", case.input(values), op, **options)


def reduce(case):
    (op, options), root = case.operator(), case.root()
    values, want = case.reduction(op, scalar=True)
    want = want if case.rank == root else None
    case.check(want, "reduce", case.input(values), op, root=root, **options)


def reduce_scatter(case):
    op, options = case.operator()
    values, want = case.reduction(op)
    case.check(case.block(want), "reduce_scatter", case.input(values), op, **options)


def broadcast(case):
    dtype, root = case.dtype(), case.root()
    want = case.array(dtype, case.shape(dtype, scalar=True))
    if case.rank != root and case.own.random() < 0.5:
        case.check(want, "broadcast", None, root=root)
    elif case.rank == root and case.own.random() < 0.5:
        case.check(want, "broadcast", case.input(want), root=root, out=case.output(want))
    else:
        x = case.input(want) if case.rank == root else case.output(want)
        assert case.call("broadcast", x, root=root) is x
        assert_same(x, want)


def allgather(case):
    shards, whole = case.shards()
    case.check(whole, "allgather", case.input(shards[case.rank]))


def gather(case):
    (shards, whole), root = case.shards(), case.root()
    want = whole if case.rank == root else None
    case.check(want, "gather", case.input(shards[case.rank]), root=root)


def scatter(case):
    dtype, root = case.dtype(), case.root()
    whole = case.array(dtype, case.shape(dtype))
    x = case.input(whole) if case.rank == root else None
    case.check(case.block(whole), "scatter", x, root=root)


def alltoall(case):
    dtype, row = case.dtype(), case.row()
    rows = case.length(dtype, row, large=False)
    if case.rng.random() < 0.5:
        rows = -(-case.length(dtype, row) // case.size)
    shape = case.note("shape", (rows * case.size, *row))
    arrays = [case.array(dtype, shape) for _ in range(case.size)]
    want = np.concatenate([case.block(array) for array in arrays])
    case.check(want, "alltoall", case.input(arrays[case.rank]))


def alltoall_with_counts(case):
    # Each rank's counts are drawn apart, so what it sends to a rank is not what it gets from it.
    dtype, row = case.dtype(), case.note("row", case.row())
    counts = [case.lengths(dtype, row) for _ in range(case.size)]
    arrays = [case.array(dtype, (sum(sent), *row)) for sent in counts]
    want = np.concatenate([split(*pair)[case.rank] for pair in zip(arrays, counts, strict=True)])
    case.check(want, "alltoall", case.input(arrays[case.rank]), counts=counts[case.rank])


def partners(case):
    """Where this rank sends to and receives from, in a random permutation."""
    order = case.note("destinations", case.rng.permutation(case.size).tolist())
    return order[case.rank], order.index(case.rank)


def send_and_recv(case):
    (dst, src), tag = partners(case), case.note("tag", int(case.rng.integers(-(2**62), 2**62)))
    dtypes = [case.dtype() for _ in range(case.size)]
    messages = [case.array(dtype, case.shape(dtype, scalar=True)) for dtype in dtypes]
    x, sending = case.input(messages[case.rank]), None
    # A send may last until it is received, so one rank in each cycle must not wait for its own.
    if case.rank < dst:
        assert case.call("send", x, dst, tag=tag) is None
    else:
        sending = case.comm.send(x, dst, tag=tag, async_op=True)
    if case.note("any sender", case.own.random() < 0.3):
        out = case.maybe_output(messages[src])
        got, sender = case.call("recv", None, tag=tag, out=out)
        assert sender == src and (out is None or got is out)
        assert_same(got, messages[src])
    else:
        case.check(messages[src], "recv", src, tag=tag)
    assert sending is None or sending.wait() is None


def sendrecv(case):
    (dst, src), dtype = partners(case), case.dtype()
    messages = [case.array(dtype, case.shape(dtype, scalar=True)) for _ in range(case.size)]
    case.check(messages[src], "sendrecv", case.input(messages[case.rank]), dst, src)


def sendrecv_in_place(case):
    (dst, src), dtype = partners(case), case.dtype()
    shape = case.shape(dtype, scalar=True)
    messages = [case.array(dtype, shape) for _ in range(case.size)]
    x = case.in_place(messages[case.rank])
    case.check(messages[src], "sendrecv", x, dst, src, out=x)


def several(case, draw):
    """Some results of `draw(large)`, or none. At most one is large, to keep the test quick."""
    count = pick(case.rng, [0, 1, 2, 2, 3, 3, 6])
    large = case.rng.integers(count + 1)
    return [draw(index == large) for index in range(count)]


def allreduce_many(case):
    op, options = case.operator()
    pairs = several(case, lambda large: case.reduction(op, scalar=True, large=large))
    want = [result for _, result in pairs]
    if case.note("in place", case.own.random() < 0.3):
        xs = [case.in_place(values) for values, _ in pairs]
        case.check(want, "allreduce_many", xs, op, out=xs, **options)
    else:
        xs = [case.input(values) for values, _ in pairs]
        case.check(want, "allreduce_many", xs, op, **options)


def reduce_scatter_many(case):
    op, options = case.operator()
    pairs = several(case, lambda large: case.reduction(op, large=large))
    xs, want = [case.input(values) for values, _ in pairs], [case.block(r) for _, r in pairs]
    case.check(want, "reduce_scatter_many", xs, op, **options)


def allgather_many(case):
    pairs = several(case, case.shards)
    xs = [case.input(shards[case.rank]) for shards, _ in pairs]
    case.check([whole for _, whole in pairs], "allgather_many", xs)


def redistribute(case):
    dtype = case.dtype()
    row = [pick(case.rng, [1, 2, 3, 7, 13]) for _ in range(case.rng.integers(4))]
    row = row if case.rng.random() < 0.7 else case.row()
    shape = case.note("shape", case.rng.permutation([case.length(dtype, row), *row]).tolist())
    whole = case.array(dtype, shape)
    old, new = case.note("axes", case.rng.integers(-len(shape), len(shape), 2).tolist())
    x = case.input(split(whole, case.note("lengths", case.cut(shape[old])), old)[case.rank])
    # The lengths of `out` decide the result, so all ranks pass one or none does.
    if case.rng.random() < 0.5:
        want = split(whole, case.note("new lengths", case.cut(shape[new])), new)[case.rank]
        case.check(want, "redistribute", x, old, new, out=case.output(want))
    else:
        case.check(case.block(whole, new), "redistribute", x, old, new, out=None)


def reshape(case):
    dtype = case.dtype()
    whole = case.array(dtype, case.shape(dtype))
    x = case.input(split(whole, case.note("lengths", case.cut(len(whole))))[case.rank])
    shape = [whole.size]
    for _ in range(case.rng.integers(4)):
        shape.append(pick(case.rng, [n for n in range(1, 70) if shape[0] % n == 0]))
        shape[0] //= shape[-1]
    shape = case.note("new shape", tuple(case.rng.permutation(shape).tolist()))
    case.check(case.block(whole.reshape(shape)), "reshape", x, shape)


CALLS = [
    allreduce,
    reduce,
    reduce_scatter,
    broadcast,
    allgather,
    gather,
    scatter,
    alltoall,
    alltoall_with_counts,
    send_and_recv,
    sendrecv,
    sendrecv_in_place,
    allreduce_many,
    reduce_scatter_many,
    allgather_many,
    redistribute,
    reshape,
]


def random_split(comm, rng):
    """A communicator, or `None`, and its members as ranks of `comm`."""
    colors = [pick(rng, [None, 0, 0, 0, 0, 2**40, 2**40]) for _ in range(comm.size)]
    keys = rng.integers(-2, 3, comm.size).tolist() if rng.random() < 0.8 else [None] * comm.size
    members = [rank for rank, color in enumerate(colors) if color == colors[comm.rank]]
    group = comm.split(colors[comm.rank], keys[comm.rank])
    assert (group is None) == (colors[comm.rank] is None)
    return group, sorted(members, key=lambda rank: keys[rank] or 0)


def random_grouping(comm, rng):
    ranks = range(comm.size)
    size = pick(rng, [n for n in range(2, comm.size + 1) if comm.size % n == 0] or [1])
    stride = pick(rng, [n + 1 for n in ranks if comm.size % ((n + 1) * size) == 0])
    grouping = paceline.Grouping(comm.size, stride, size)
    places = [rank // (stride * size) * stride + rank % stride for rank in ranks]
    # The complement, where it is a plain stride or run too.
    if (stride == 1 or stride * size == comm.size) and rng.random() < 0.3:
        grouping, places = grouping.transpose(), [rank // stride % size for rank in ranks]
    return comm.group(grouping), [rank for rank in ranks if places[rank] == places[comm.rank]]


NESTINGS = [
    [],
    [random_split],
    [random_grouping],
    [],
    [random_split, random_split],
    [random_split, random_grouping],
    [random_grouping, random_split],
]


def check_every_call(world, turn):
    comm, members = world, list(range(world.size))
    with contextlib.ExitStack() as groups:
        for depth, divide in enumerate(NESTINGS[turn % len(NESTINGS)]):
            comm, ranks = divide(comm, np.random.default_rng([SEED, turn, depth, *members]))
            if comm is None:
                return
            groups.enter_context(comm)
            members = [members[rank] for rank in ranks]
            where = f"turn {turn}: {divide.__name__} should give {members}"
            assert (comm.rank, comm.size) == (members.index(world.rank), len(members)), where
            assert comm.allgather(world.rank).tolist() == members, where

        for index, call in enumerate(CALLS):
            seed = [SEED, world.size, turn, index, members[0]]
            case = Case(comm, seed)
            try:
                call(case)
                case.check_memory()
            except Exception as error:
                raise AssertionError(
                    f"{call.__name__} with seed {seed}, on rank {comm.rank} of the group "
                    f"{members}: {', '.join(case.notes)}: {error!r}"
                ) from error


@on_ranks(
    *[(1, 1), (2, 1), (1, 3), (2, 2), (5, 1), (3, 2), (7, 1), (4, 2), (3, 3)],
    flags=["--timeout", "60"],
)
def test_every_call_agrees_with_numpy(comm):
    for turn in range(120 // (comm.size + 2)):
        check_every_call(comm, turn)


def rough(dtype, ranks, length):
    """A row for each rank, of such different magnitudes that the order of a sum shows."""
    rng, shape = np.random.default_rng(length), (ranks, length)
    return np.ldexp(rng.normal(size=shape), rng.integers(-12, 10, shape)).astype(dtype)


@on_ranks((6, 1), (3, 2), (1, 6))
def test_a_reproducible_sum_has_the_bits_of_a_loop_in_rank_order(comm):
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        for length in (1, 5, 1000, 40_001):
            rows = rough(dtype, comm.size, length)
            total = functools.reduce(np.add, rows.astype(np.float32))
            x, want = rows[comm.rank], total.astype(dtype)
            block = np.array_split(want, comm.size)[comm.rank]

            assert_same(comm.allreduce(x, reproducible=True), want)
            assert_same(comm.reduce_scatter(x, reproducible=True), block)
            reduced = comm.reduce(x, root=4, reproducible=True)
            if comm.rank == 4:
                assert_same(reduced, want)

            fused = [np.ones(7, dtype), np.ones(3, np.int8), x, np.ones(50_000, dtype)]
            assert_same(comm.allreduce_many(fused, reproducible=True)[2], want)
            assert_same(comm.reduce_scatter_many(fused, reproducible=True)[2], block)

            larger, inside = np.ones(400_003, dtype), slice(130_001, 130_001 + length)
            larger[inside] = x
            assert_same(comm.allreduce(larger, reproducible=True)[inside], want)

    # In bfloat16, 256 + 1 is 256. Only a wider sum gets to 259, which rounds to 260.
    four = comm.split(0 if comm.rank < 4 else None)
    for length in (1, 300_000):
        x = np.full(length, [256, 1, 1, 1, 0, 0][comm.rank], ml_dtypes.bfloat16)
        for group in filter(None, [comm, four]):
            assert_same(group.allreduce(x, reproducible=True), np.full_like(x, 260))


@on_ranks((3, 1), (2, 2))
def test_a_compressed_sum_is_close_and_the_same_on_all_ranks(comm):
    for length in (0, 1, 1000, 16_385, 400_003):
        rows = rough(np.float32, comm.size, length)
        x, exact = rows[comm.rank].copy(), rows.sum(axis=0, dtype=np.float64)
        # A value is rounded at most once on its way to each other rank, and once on its way back.
        slack = (comm.size + 1) * 2.0**-8 * np.abs(rows).sum(axis=0)
        mine = np.array_split(np.arange(length), comm.size)[comm.rank]
        everywhere = [
            comm.allreduce(x, compress="bfloat16"),
            *comm.allreduce_many([x, x], compress="bfloat16"),
        ]
        for result in everywhere:
            assert comm.allgather(result).tobytes() == result.tobytes() * comm.size, length
        results = [(result, ...) for result in everywhere]
        results.append((comm.reduce_scatter(x, compress="bfloat16"), mine))
        reduced = comm.reduce(x, root=1, compress="bfloat16")
        if comm.rank == 1:
            results.append((reduced, ...))
        for result, part in results:
            assert (result.dtype, result.shape) == (x.dtype, exact[part].shape), length
            assert (np.abs(result - exact[part]) <= slack[part]).all(), length
        assert_same(x, rows[comm.rank])

    for name in ("allreduce", "reduce", "reduce_scatter", "allreduce_many", "reduce_scatter_many"):
        with pytest.raises(paceline.UsageError, match="reproducible"):
            getattr(comm, name)(
                [x] if "many" in name else x, reproducible=True, compress="bfloat16"
            )
    assert comm.allreduce(1) == comm.size
