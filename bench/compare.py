"""One job in which Paceline, Gloo and Open MPI take turns at float32 collectives from Python."""

import argparse
import contextlib
import json
import os
import shutil
import warnings
from pathlib import Path

import collectives
import faults
import limit
import mpi_twins
import network
import paceline
import turns
import wire

OURS, GLOO, MPI, LIMIT = "Paceline", "Gloo", "Open MPI", "the limit"
_UNITS = {"M": 20, "K": 10, "": 0}


def parse_size(text: str) -> int:
    digits = text.rstrip("MK")
    return int(digits) << _UNITS[text[len(digits) :]]


def name_size(size: int) -> str:
    unit = next(unit for unit, shift in _UNITS.items() if size >> shift)
    return f"{size >> _UNITS[unit]} {unit}{'i' * bool(unit)}B"


def rank_main(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    comm = stack.enter_context(paceline.connect())
    if comm.local_rank == 0 and args.delay_ms is None:
        if args.loss:
            faults.lose_packets(args.loss)
        if args.gbit:
            faults.limit_rate(args.gbit * 1e9)
    if "gloo" in args.peers:
        # Otherwise it warns that the pods' addresses have no names.
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
        warnings.simplefilter("ignore", FutureWarning)
        import torch

        torch.distributed.init_process_group("gloo")
        stack.callback(torch.distributed.destroy_process_group)
    twin = stack.enter_context(mpi_twins.twin(comm, args.pods)) if "mpi" in args.peers else None
    bare = stack.enter_context(limit.twin(comm, args.mtu)) if "limit" in args.peers else None

    rows = []
    for name in args.collectives:
        for size in args.sizes:
            collective = collectives.Collective(name, size, comm.rank, comm.size)
            contestants = {OURS: [turns.timed(collective.with_paceline(comm))]}
            for dtype in args.compress:
                contestants[dtype] = [turns.timed(collective.with_paceline(comm, compress=dtype))]
            if "gloo" in args.peers:
                contestants[GLOO] = turns.gloo_turns(collective.with_gloo())
            if twin:
                contestants[MPI] = [twin.timed(name, size)]
            if bare and name == "allreduce" and size >= 1 << 18:
                contestants[LIMIT] = [bare(size)]
            seconds = turns.race(comm, contestants, args.rounds)
            # For each GB of the array, in one pod.
            cpu = {
                who: min(turns.cpu_seconds(comm, way, seconds[who]) for way in ways)
                / (args.pods * size / 1e9)
                for who, ways in contestants.items()
                if args.cpu and size >= 1 << 20 and who in (OURS, GLOO)
            }
            rows.append({"collective": name, "bytes": size, "seconds": seconds, "cpu": cpu})
            if comm.rank == 0:
                cells = [f"{OURS} {seconds[OURS] * 1e6:9.1f} us"] + [
                    f"{other} {time * 1e6:9.1f} us ({time / seconds[OURS]:.2f}x)"
                    for other, time in list(seconds.items())[1:]
                ]
                cells += [f"{who} {time:.2f} CPU s/GB" for who, time in cpu.items()]
                print(f"{name:>14} {name_size(size):>8}", *cells, sep="   ", flush=True)
    if args.json and comm.rank == 0:
        args.json.write_text(json.dumps(rows))


def emulated_link(args: argparse.Namespace) -> list[str]:
    """The kernel can do all but a delay."""
    if args.delay_ms is None:
        return []
    delay, jitter = args.delay_ms / 1000, args.jitter_ms / 1000
    link = wire.Link(delay_seconds=delay, jitter_seconds=jitter, loss=args.loss)
    if args.gbit:
        queue_bytes = args.gbit * 1e9 / 8 * faults.QUEUE_SECONDS + faults.BURST_BYTES
        link = link._replace(bits_per_second=args.gbit * 1e9, queue_bytes=queue_bytes)
    return wire.on_all(args.pods, link)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    network.add_job_arguments(parser)
    names = [*collectives.NAMES, collectives.GATHER]
    sizes = [parse_size(size) for size in ("8", "4K", "256K", "4M", "64M")]
    parser.add_argument("--collectives", nargs="+", choices=names, default=names[:1])
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=sizes, metavar="8|4K|64M")
    peers = ["gloo", "mpi", "limit"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers[:2])
    parser.add_argument(
        "--compress", nargs="+", default=[], help="also with these types on the wire"
    )
    parser.add_argument("--cpu", action="store_true", help="also CPU time, from 1 MiB")
    parser.add_argument("--gbit", type=float, help="limit each pod's link, in Gbit/s")
    parser.add_argument("--delay-ms", type=float, help="delay each packet, one way")
    parser.add_argument("--jitter-ms", type=float, default=0, help="add up to this to the delay")
    parser.add_argument("--loss", type=float, default=0, help="drop this share of the packets")
    parser.add_argument("--busy", action="store_true", help="with a busy process for each core")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    args = parser.parse_args()
    if "limit" in args.peers and (args.pods, args.ranks_per_pod) != (2, 1):
        parser.error("the limit is for two pods of one rank")
    is_rank = "PACELINE_SOCKET" in os.environ
    if "mpi" in args.peers and not shutil.which("mpirun"):
        args.peers.remove("mpi")
        if not is_rank:
            print("Open MPI: skipped, since mpirun is not installed")
    if is_rank:
        with contextlib.ExitStack() as stack:
            rank_main(args, stack)
    else:
        shape = args.pods, args.ranks_per_pod, args.mtu
        with faults.busy_loops(len(os.sched_getaffinity(0)) if args.busy else 0):
            network.rerun_as_job(*shape, args.run_flags, emulated_link(args))


if __name__ == "__main__":
    main()
