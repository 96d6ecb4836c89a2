"""Runs PyTorch's own `distributed_test` on Gloo and on Paceline in its place, and compares them.

Arguments are parts of names of tests, whose output is then shown.
"""

import json
import os
import subprocess
import sys
import unittest

RANKS = 3
# These look for Gloo's name or wording. docs/pytorch.md lists them.
EXPECTED_FAILURES = {
    "test_barrier_timeout_full_group",
    "test_ddp_logging_data_cpu",
    "test_get_backend",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


def run_here(patterns, report):
    import torch
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(torch.multiprocessing.get_context("fork").Process)

    # Many tests also look for the profiler's events of Gloo, such as "gloo:all_reduce".
    distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()
    torch.set_num_threads(1)
    outcomes = {}
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if not patterns or any(pattern in name for pattern in patterns):
            Suite.setUpClass()
            Suite(name).run(result := unittest.TestResult())
            problems = "".join(text for _, text in result.errors + result.failures)
            outcomes[name] = problems or ("skipped" if result.skipped else "passed")
    json.dump(outcomes, report)


def run_apart(replaces, patterns):
    variables = {"BACKEND": "gloo", "WORLD_SIZE": str(RANKS), "PACELINE_REPLACE_GLOO": replaces}
    read, write = os.pipe()
    output = None if patterns else subprocess.DEVNULL
    with subprocess.Popen(
        [sys.executable, __file__, *patterns],
        env={**os.environ, **variables, "SUITE_REPORT": str(write)},
        pass_fds=[write],
        stdout=output,
        stderr=output,
    ):
        os.close(write)
        with open(read) as report:
            return json.load(report)


def main(patterns):
    gloo, ours = run_apart("0", patterns), run_apart("1", patterns)
    due = {name for name, outcome in gloo.items() if outcome == "passed"}
    failed = {name for name in due if ours[name] != "passed"}
    surprises = sorted(failed ^ (EXPECTED_FAILURES & due))
    for name in surprises:
        print(f"==== {name}\n{ours[name]}")
    print(f"Gloo passes {len(due)} of {len(gloo)} tests, and Paceline {len(due - failed)} of those")
    sys.exit(bool(surprises) or not due)


if __name__ == "__main__":
    if descriptor := os.environ.get("SUITE_REPORT"):
        with open(int(descriptor), "w") as report:
            run_here(sys.argv[1:], report)
    else:
        main(sys.argv[1:])
