"""A group's calls on the GPU. As with NCCL, a CUDA stream waits for them instead of the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from paceline import _ahead, _native
from paceline._communicator import Communicator
from paceline._devices import DeviceArray
from paceline._errors import Error
from paceline._grouping import Grouping
from paceline._handle import Handle
from paceline._torch import is_turned_on

if TYPE_CHECKING:
    from paceline._requests import Prepared

# A call that runs ahead makes no new arrays.
_NOTHING: _native.Outcome = [], None, None, None, False


class StreamHandle(Handle[Any]):
    def __init__(self, pending: _native.Pending, *others: Any) -> None:
        self._pending = pending
        self.ahead: list[_ahead.Call] = []
        """It holds the call once a stream has been left to wait for that."""
        super().__init__(pending, *others)

    def may_run_ahead(self) -> bool:
        return self._pending.is_offered()

    def follow(self, stream: Any) -> list[torch.Tensor]:
        """Makes the result valid on `stream`. Returns the tensors whose memory the call uses."""
        self._pending.wait_for_launch()
        with self._lock:
            if self._call and self._pending.precede(stream.cuda_stream):
                self.ahead.append(_ahead.Call(self._pending, self._epoch))
                self._result, self._call = self._call[1](_NOTHING), None
                Handle._running.discard(self)
        # The interrupt may have come before the call was known.
        for call in self.ahead:
            if error := call.error():
                raise error
        self._collect()
        owners = (x.owner if isinstance(x, DeviceArray) else x for x in self._pending.take_owners())
        return [owner for owner in owners if isinstance(owner, torch.Tensor)]


class OnStreams(Communicator):
    _handle_type = StreamHandle
    _runs_ahead: bool

    @classmethod
    def beside(cls, comm: Communicator) -> OnStreams:
        """Another sequence of calls for the same ranks. It waits for nobody."""
        made = cls(comm._open().group(Grouping.all(comm.size)._native))
        made._runs_ahead = not is_turned_on("PACELINE_BLOCKING_WAIT")
        return made

    def _call(
        self,
        prepare: Callable[[], Prepared],
        label: str | None,
        timeout: float | None,
        async_op: bool,
        owed: bool = True,
    ) -> Any:
        streams = []

        def prepare_to_run_ahead() -> Prepared:
            _ahead.check()
            request, finish = prepare()
            if (gpu := request.gpu_of_all_arrays()) is not None:
                request.runs_ahead = self._runs_ahead
                streams.append(torch.cuda.current_stream(gpu))
            return request, finish

        try:
            handle = super()._call(prepare_to_run_ahead, label, timeout, True, owed)
            if async_op:
                return handle
            for stream in streams:
                handle.follow(stream)
            return handle._relay()
        except Error as error:
            _ahead.GpuFailure(error, self.epoch, None).take()
            raise
