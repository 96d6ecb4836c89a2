"""Busy cores, outages and reordering must not be taken for slow ranks or for bad links."""

import contextlib
import threading
import time

import faults
import pytest
import wire
from jobs import check, needs_namespaces, run

from tools import ask, first, named, needs_nft, train

pytestmark = pytest.mark.alone


def never(kinds, condition):
    """The first status that meets the condition. None until then may have these findings."""

    def is_met(status):
        assert not [each for each in status["findings"] if each["kind"] in kinds], status["links"]
        return condition(status)

    return first("status", is_met)


def is_starved(status, what, rank):
    return any(
        each["kind"] == "starved" and rank in each["ranks"] and each["detail"].startswith(what)
        for each in status["findings"]
    )


def crowded_sidecar(comm, delay_seconds):
    def is_measured(status):
        known = [not link["is_rtt_provisional"] for link in status["links"]]
        return known == [True, True] and is_starved(status, "the sidecar", 1)

    def look():
        status = never(("straggler",) if delay_seconds else ("straggler", "slow_link"), is_measured)
        assert is_starved(ask("doctor"), "the sidecar", 1)
        if delay_seconds:
            status = first("status", lambda s: is_measured(s) and ("slow_link", [0, 1]) in named(s))
        assert all(link["rtt_seconds"] < delay_seconds + 0.01 for link in status["links"]), status

    if comm.rank == 0 and delay_seconds:
        wire.impair(0, wire.Link(delay_seconds=delay_seconds))
    with faults.crowd(faults.event_loop_thread(), 6) if comm.rank else contextlib.nullcontext():
        train(comm, look)


def test_a_starved_sidecar_is_named_and_makes_no_slow_link():
    check(job := run(crowded_sidecar, 2, flags=["--peer-timeout=60"], arguments=(0,)), range(2))
    assert not job.stderr


@needs_namespaces
def test_a_starved_sidecar_neither_hides_nor_lengthens_a_real_delay():
    flags = ["--transport=quic", "--peer-timeout=60"]
    check(run(crowded_sidecar, 2, flags=flags, arguments=(0.02,), mtu=1500), range(2))


def compute():
    end = time.thread_time() + 0.003
    while time.thread_time() < end:
        pass


def crowded_rank(comm):
    """Rank 1 is late only because it waits for a core, and rank 2 because it is slower."""

    def look():
        status = first("status", lambda s: s["stragglers"] and is_starved(s, "rank", 1))
        assert status["stragglers"] == [2], status["findings"]

    def step():
        compute()
        time.sleep(0.2 * (comm.rank == 2))

    thread = threading.get_native_id()
    with faults.crowd(thread, 3) if comm.rank == 1 else contextlib.nullcontext():
        train(comm, look, step=step)


def test_a_starved_rank_is_told_from_a_slow_one():
    check(job := run(crowded_rank, 5), range(5))
    assert all(line.startswith("paceline: rank 2 ") for line in job.stderr.splitlines()), job.stderr


def unreliable(comm):
    def look():
        faults.ip(faults.mute_towards(1))
        first("status", lambda status: (call := status["ranks"][0]["call"]) and call[1] > 1)
        faults.ip(faults.mute_towards(1).replace("replace", "delete"))
        end = time.monotonic() + 7
        never(("lossy_link",), lambda _: time.monotonic() > end)
        faults.lose_packets(0.05)
        status = first("status", lambda status: ("lossy_link", [0, 1]) in named(status))
        assert not status["stragglers"]
        [link] = [link for link in status["links"] if link["from"] == 1]
        assert 0.008 < link["lost_packets"] / link["sent_packets"] < 0.06, link

    if comm.rank == 1:
        wire.impair(1, wire.Link(reordering=0.1))
    comm.barrier()
    train(comm, look, values=1 << 15)


@needs_namespaces
@needs_nft
@pytest.mark.parametrize("transport", ["quic", "tcp"])
def test_a_blackout_and_reordering_are_no_loss_and_do_not_hide_it(transport):
    flags = ["--transport", transport, "--peer-timeout=60"]
    check(run(unreliable, 2, flags=flags, mtu=1500), range(2))
