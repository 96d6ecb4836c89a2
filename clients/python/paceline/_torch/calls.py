"""torch's collectives, under the names and with the arguments that it calls a backend with."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline import _ahead
from paceline._arguments import lengths
from paceline._errors import Error, UsageError
from paceline._failures import Failure
from paceline._native import Request
from paceline._requests import producing
from paceline._torch import callbacks, compressing
from paceline._torch.buckets import Buckets
from paceline._torch.tensors import IntegerMean, Parts, Target, fill, flat, only
from paceline._torch.work import Backlog, Finish, Work
from paceline._torch.world import Group

if TYPE_CHECKING:
    from paceline._arrays import Operand
    from paceline._communicator import Communicator
    from paceline._requests import Prepared

Tensors = Sequence[Tensor]

_OPERATORS = {"PRODUCT": "prod", "AVG": "mean", "PREMUL_SUM": "sum"}
_SUM: Any = torch.distributed.AllreduceOptions()
_PREMULTIPLIED = type(_SUM.reduceOp.op).PREMUL_SUM
_AVERAGE = type(_SUM.reduceOp.op).AVG
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


@functools.cache
def _operator_name(kind: Any) -> str:
    return _OPERATORS.get(kind.name, kind.name.lower())


def _is_integer_mean(opts: Any, x: Tensor) -> bool:
    """Paceline's own mean refuses integers. torch's takes them, and Lightning counts on that."""
    return x.dtype in _INTEGERS and getattr(opts, "reduceOp", _SUM.reduceOp).op == _AVERAGE


def _reduction(opts: Any, x: Tensor) -> tuple[Tensor, str]:
    op = getattr(opts, "reduceOp", _SUM.reduceOp)
    if (kind := op.op) == _PREMULTIPLIED:
        x = x * op.__getstate__()[1]
    return (x.long(), "sum") if _is_integer_mean(opts, x) else (x, _operator_name(kind))


class Calls:
    group: Group

    def adopt(self, group: Group) -> None:
        self.group, self.made, self.backlog = group, 0, Backlog()
        self.buckets = Buckets()

    def _comm(self, *tensors: Tensor) -> Communicator:
        """The sequence of calls for the device of the first tensor."""
        return self.group.gpu_comm if tensors and tensors[0].is_cuda else self.group.comm

    def _how(self, comm: Communicator, opts: Any) -> dict[str, Any]:
        """The options of a collective, once it is that collective's turn."""
        try:
            callbacks.take_place(self.backlog.order, self.group.timeout)
        except Error as error:
            # The other ranks may have made this call, and nobody may look at the callback's future.
            comm._open().refuse()
            Failure(error, comm.epoch, "a collective in a future's callback")
            raise
        return self._options(opts)

    def _how_to_reduce(
        self, comm: Communicator, opts: Any, outs: Sequence[Target]
    ) -> dict[str, Any]:
        """An integer mean travels as a sum, and must not pass for another rank's sum."""
        is_mean = any(isinstance(out, IntegerMean) for out in outs)
        how = self._how(comm, opts) | compressing.options(comm)
        return {**how, "label": "mean"} if is_mean else how

    def _target(self, tensor: Tensor, opts: Any) -> Target:
        """For the result of a reduction."""
        if _is_integer_mean(opts, tensor):
            return IntegerMean(tensor, self.group.comm.size)
        return Target(tensor)

    def _options(self, opts: Any) -> dict[str, Any]:
        given = getattr(opts, "timeout", None)
        return {
            "timeout": given if given and given > timedelta(0) else self.group.timeout,
            "async_op": getattr(opts, "asyncOp", True),
        }

    def _work(self, like: Tensors, finish: Finish, *calls: Any, after: Sequence[Work] = ()) -> Work:
        self.made += 1
        work = Work(like, calls, finish, self.group.comm.epoch, self.backlog, after)
        return self.backlog.add(work)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor = only(tensors)
        if (bucket := self.buckets.find(tensor)) and (opts or _SUM).reduceOp == _SUM.reduceOp:
            return self._allreduce_bucket(tensor, bucket, opts)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        comm, out = self._comm(tensor), self._target(tensor, opts)
        x, op = _reduction(opts, out.flat)
        call = comm.allreduce(x, op, out=out.flat, **self._how_to_reduce(comm, opts, [out]))
        return self._work([x], lambda _: [out.filled()], call)

    allreduce_sparse = allreduce

    def _allreduce_bucket(self, tensor: Tensor, bucket: Operand, opts: Any) -> Work:
        """DDP makes this call in every step, with cold caches, so it skips what it can."""

        def prepare() -> Prepared:
            return Request.allreduce(bucket, bucket, ("sum", False, None)), lambda _: [tensor]

        comm = self.group.comm
        return self._work((), list, comm._call(prepare, None, **self._how(comm, opts)))

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        if _is_integer_mean(opts, tensor):
            raise UsageError("sparse tensors of integers can be summed, but not averaged")
        x, op = _reduction(opts, tensor.detach().coalesce())
        if op not in ("sum", "mean"):
            raise UsageError(f"sparse tensors can be summed or averaged, but the operator is {op}")
        comm, shape = self._comm(x), tuple(x.shape)
        parts, label = [x.indices().T, x.values()], f"sparse {shape}"
        call = comm.allgather_many(parts, label=label, **self._how(comm, opts))

        def finish(gathered: Tensors) -> list[Tensor]:
            indices, values = gathered
            total = torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=True)
            total = total.coalesce()
            with torch.no_grad():
                return [tensor.copy_(total / comm.size if op == "mean" else total)]

        return self._work([x], finish, call)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        outs = [self._target(tensor, opts) for tensor in tensors]
        return self._reduce_many("allreduce_many", [out.flat for out in outs], outs, opts)

    def _reduce_many(self, name: str, xs: Tensors, outs: list[Target], opts: Any) -> Work:
        pairs = [_reduction(opts, x) for x in xs]
        if len({op for _, op in pairs}) > 1:
            raise UsageError("one coalesced call cannot average both integers and other types")
        comm = self._comm(*xs)
        call = getattr(comm, name)(
            [x for x, _ in pairs],
            pairs[0][1] if pairs else "sum",
            out=[out.flat for out in outs],
            **self._how_to_reduce(comm, opts, outs),
        )
        return self._work(xs, lambda _: [out.filled() for out in outs], call)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, root = only(tensors), opts.rootRank
        comm, out = self._comm(tensor), self._target(tensor, opts)
        x, op = _reduction(opts, out.flat)
        call = comm.reduce(x, op, root=root, out=out.flat, **self._how_to_reduce(comm, opts, [out]))
        return self._work([x], lambda _: [out.filled() if comm.rank == root else tensor], call)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = only(tensors), getattr(opts, "rootRank", 0)
        comm, out = self._comm(tensor), Target(tensor)
        call = comm.broadcast(out.flat, root=root, **self._how(comm, opts))
        return self._work([tensor], lambda _: [tensor if comm.rank == root else out.filled()], call)

    def _rows(self, out: Target, x: Tensor) -> Tensor:
        """With a row for each rank, inputs of different sizes are a mismatch."""
        size = self.group.comm.size
        if out.flat.numel() != size * x.numel():
            raise UsageError(
                f"{size} ranks give {x.numel()} elements each, "
                f"but the output has {out.flat.numel()}"
            )
        return out.flat.view(size, x.numel())

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        out, x = Target(output), flat(tensor)
        (call,) = self._gather_each([x[None]], [self._rows(out, x)], opts)
        return self._work([x], lambda _: [out.filled()], call)

    def _gather_each(self, xs: Tensors, outs: Tensors, opts: Any) -> list[Any]:
        """One allgather for each tensor. A fused one is taken apart on the host, without NCCL."""
        comm, calls = self._comm(*xs), []
        for at, (x, out) in enumerate(zip(xs, outs, strict=True)):
            prepare = functools.partial(producing, x, out, Request.allgather_equal)
            label = f"tensor {at + 1} of {len(xs)}" if len(xs) > 1 else None
            calls.append(comm._call(prepare, label, **self._how(comm, opts)))
        return calls

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        outs, xs = [Target(output) for output in outputs], [flat(x)[None] for x in tensors]
        rows = [self._rows(out, x) for out, x in zip(outs, xs, strict=True)]
        if (comm := self._comm(*xs)) is self.group.gpu_comm:
            calls = self._gather_each(xs, rows, opts)
        else:
            calls = [comm.allgather_many(xs, out=rows, **self._how(comm, opts))]
        return self._work(xs, lambda *_: [out.filled() for out in outs], *calls)

    def allgather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Work:
        comm, x = self._comm(only(tensors)), flat(only(tensors))
        parts = Parts(outputs[0], comm.size, x).expect(x.numel(), comm.rank)
        call = comm.allgather(x, out=parts.empty(), label=parts.label(), **self._how(comm, opts))
        return self._work([x], parts.fill, call)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        comm, xs = self._comm(*tensors), [flat(tensor)[None] for tensor in tensors]
        if any(len(of_rank) != len(xs) for of_rank in outputs):
            raise UsageError(f"each rank's list of outputs needs {len(xs)} tensors")
        lists = [
            Parts([of_rank[at] for of_rank in outputs], comm.size, x).expect(x.numel())
            for at, x in enumerate(xs)
        ]

        def finish(gathered: Tensors) -> list[Tensor]:
            for parts, joined in zip(lists, gathered, strict=True):
                parts.fill(joined)
            return [tensor for of_rank in outputs for tensor in of_rank]

        if comm is self.group.gpu_comm:
            outs = [parts.rows() for parts in lists]
            return self._work(xs, lambda *each: finish(each), *self._gather_each(xs, outs, opts))
        return self._work(xs, finish, comm.allgather_many(xs, **self._how(comm, opts)))

    def gather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        comm, x, root = self._comm(only(tensors)), flat(only(tensors)), opts.rootRank
        parts = Parts(outputs[0], comm.size, x).expect(x.numel()) if comm.rank == root else None
        call = comm.gather(x[None], root=root, out=parts and parts.rows(), **self._how(comm, opts))
        return self._work([x], lambda joined: parts.fill(joined) if parts else [], call)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        comm, x, root = self._comm(tensor), flat(tensor), opts.rootRank
        out = Target(output) if comm.rank == root else None
        call = comm.gather(
            x[None], root=root, out=out and self._rows(out, x), **self._how(comm, opts)
        )
        return self._work([x], lambda _: [out.filled()] if out else [], call)

    def scatter(self, outputs: Tensors, tensors: Sequence[Tensors], opts: Any) -> Work:
        comm, out, root = self._comm(only(outputs)), Target(only(outputs)), opts.rootRank
        x, count = None, out.flat.numel()
        if comm.rank == root:
            x = Parts(tensors[0], comm.size, out.flat).expect(count).join().view(comm.size, count)
        call = comm.scatter(x, root=root, out=out.flat[None], **self._how(comm, opts))
        return self._work([out.flat], lambda _: [out.filled()], call)

    def _blocks(self, tensor: Tensor, out: Target) -> Tensor:
        size, count = self.group.comm.size, out.flat.numel()
        if tensor.numel() != size * count:
            raise UsageError(
                f"{size} ranks get {count} elements each, but the input has {tensor.numel()}"
            )
        return flat(tensor)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        comm, out = self._comm(output), self._target(output, opts)
        x, op = _reduction(opts, self._blocks(tensor, out))
        call = comm.reduce_scatter(x, op, out=out.flat, **self._how_to_reduce(comm, opts, [out]))
        return self._work([x], lambda _: [out.filled()], call)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        outs = [self._target(output, opts) for output in outputs]
        xs = [self._blocks(tensor, out) for tensor, out in zip(tensors, outs, strict=True)]
        return self._reduce_many("reduce_scatter_many", xs, outs, opts)

    def reduce_scatter(
        self, outputs: Tensors, tensors: Sequence[Tensors], opts: Any = None
    ) -> Work:
        comm, output = self._comm(only(outputs)), only(outputs)
        parts = Parts(tensors[0], comm.size, output).expect(output.numel(), comm.rank)
        if not (uneven := parts.label()):
            return self.reduce_scatter_single(output, parts.join(), opts)
        total = self._target(parts.join(), opts)
        x, op = _reduction(opts, total.flat)
        how = self._how_to_reduce(comm, opts, [total])
        how["label"] = how.get("label", "") + uneven

        def finish(_: Tensor) -> list[Tensor]:
            fill(output, torch.split(total.filled(), parts.counts)[comm.rank])
            return [output]

        return self._work([x], finish, comm.allreduce(x, op, out=total.flat, **how))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        comm, out = self.group.comm, Target(output)
        if not input_rows and tensor.dim() and len(tensor) % comm.size:
            raise UsageError(f"{len(tensor)} rows cannot be split equally among {comm.size} ranks")
        sent, expected = (
            [n * math.prod(x.shape[1:]) for n in rows] or [x.numel() // comm.size] * comm.size
            for x, rows in ((tensor, input_rows), (output, output_rows))
        )
        return self._exchange(
            flat(tensor), sent, out.flat, expected, lambda _: [out.filled()], opts
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        sent, parts = (Parts(each, self.group.comm.size, tensors[0]) for each in (tensors, outputs))
        return self._exchange(
            sent.join(), sent.counts, parts.empty(), parts.counts, parts.fill, opts
        )

    def _exchange(
        self,
        x: Tensor,
        sent: list[int],
        out: Tensor,
        expected: list[int],
        finish: Finish,
        opts: Any,
    ) -> Work:
        comm = self._comm(x)
        how = self._how(comm, opts)

        def prepare() -> Prepared:
            if not len(sent) == len(expected) == comm.size:
                raise UsageError(f"split sizes need an entry for each of {comm.size} ranks")
            if sum(expected) != len(out):
                raise UsageError(
                    f"the output's split sizes make {sum(expected)} elements, but it has {len(out)}"
                )
            counts = (lengths("split sizes", each) for each in (sent, expected))
            return producing(x, out, Request.exchange, *counts)

        return self._work([x], finish, comm._call(prepare, None, **how))

    def barrier(self, opts: Any = None) -> Work:
        """As with Gloo, all earlier collectives have their results once this has."""
        earlier = list(self.backlog.works.values())
        is_for_gpu = getattr(opts and opts.device, "type", None) == "cuda"
        comm = self.group.gpu_comm if is_for_gpu else self.group.comm

        def finish(_: None) -> list[Tensor]:
            _ahead.confirm()
            return []

        return self._work((), finish, comm.barrier(**self._how(comm, opts)), after=earlier)

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        call = self.group.comm.send(flat(only(tensors)), dst, tag=tag, **self._options(None))
        return Work((), [call], lambda _: list(tensors), self.group.comm.epoch)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        out, sender = Target(only(tensors)), []

        def finish(received: Any) -> list[Tensor]:
            sender.append(received[1] if src is None else src)
            return [out.filled()]

        call = self.group.comm.recv(src, tag=tag, out=out.flat, **self._options(None))
        work = Work([out.flat], [call], finish, self.group.comm.epoch)
        work.sender = sender
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)
