"""What the metrics and the flight recorder add to an allreduce of 4 KiB.

Two jobs, of which one records nothing, take turns by the clock. The other is scraped in each turn.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time

import numpy as np
import paceline

# Jobs differ more than the turns of one job do, so there are many short ones.
JOBS, TURNS, CALLS, TURN_SECONDS = 40, 10, 500, 0.08


def scrape() -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PACELINE_SOCKET"])
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        connection.makefile("rb").read()


def take_turns(start: float, records: bool) -> None:
    comm, values, times = paceline.connect(), np.zeros(1024, np.float32), []
    for turn in range(TURNS):
        time.sleep(max(0, start + (2 * turn + records) * TURN_SECONDS - time.time()))
        if records:
            scrape()
        comm.barrier()
        began = time.perf_counter()
        for _ in range(CALLS):
            comm.allreduce(values, out=values)
        times.append(time.perf_counter() - began)
    if comm.rank == 0:
        print(json.dumps(times))


def ratios() -> list[float]:
    rank = [sys.executable, __file__, str(time.time() + 1.5)]
    jobs = [
        subprocess.Popen(
            ["paceline", "run", "-n", "2", *flags, "--", *rank, role], stdout=subprocess.PIPE
        )
        for flags, role in ((["--no-recorder"], "off"), ([], "on"))
    ]
    off, on = (json.loads(job.communicate()[0]) for job in jobs)
    return [with_it / without for with_it, without in zip(on, off, strict=True)]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        take_turns(float(sys.argv[1]), sys.argv[2] == "on")
    else:
        costs = [statistics.median(ratios()) - 1 for _ in range(JOBS)]
        low, median, high = statistics.quantiles(costs)
        print(
            f"metrics and recorder add {median:+.1%} at 4 KiB "
            f"(quartiles {low:+.1%} and {high:+.1%} over {JOBS} pairs of jobs)"
        )
