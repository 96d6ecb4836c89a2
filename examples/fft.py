"""A 3-D FFT of an array that is sharded in slabs of uneven sizes.

    paceline run -n 4 -- python examples/fft.py

A rank can transform only the axes along which the array is not sharded. So each rank first
transforms axes 1 and 2. The ranks then shard the array along axis 1 instead, and transform axis 0.
"""

import numpy as np
import paceline
from numpy.typing import NDArray

Complexes = NDArray[np.complex128]

SHAPE = (45, 34, 20)


def fftn(comm: paceline.Communicator, slab: Complexes) -> Complexes:
    """Transforms an array that is sharded on axis 0. The result is sharded in the same way."""
    planes = np.fft.fft2(slab, axes=(1, 2))
    columns = comm.redistribute(planes, 0, 1)
    # Without `out`, the slabs would come back as numpy.array_split cuts them.
    spectrum = np.empty(slab.shape, np.complex128)
    comm.redistribute(np.fft.fft(columns, axis=0), 1, 0, out=spectrum)
    return spectrum


def main() -> None:
    # Every rank makes the whole array only so that it can check its part of the result.
    rng = np.random.default_rng(0)
    whole = rng.normal(size=SHAPE) + 1j * rng.normal(size=SHAPE)

    with paceline.connect() as comm:
        start, stop = (SHAPE[0] * r**2 // comm.size**2 for r in (comm.rank, comm.rank + 1))
        spectrum = fftn(comm, whole[start:stop])

        difference = np.abs(spectrum - np.fft.fftn(whole)[start:stop]).max(initial=0)
        error = float(comm.allreduce(difference, "max"))
        planes = comm.allgather(np.array(stop - start))
        if comm.rank == 0:
            print(f"transformed {SHAPE} in slabs of {planes.tolist()} planes")
            print(f"largest difference from numpy.fft.fftn: {error:.1e}")
        if not error < 1e-9:
            raise SystemExit("the transform is wrong")


if __name__ == "__main__":
    main()
