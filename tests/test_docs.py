"""The manual's examples run, its links lead somewhere, and it names one version."""

import os
import re
import sys
import textwrap
from pathlib import Path

import paceline
import pytest
from jobs import PACELINE, ROOT, finish

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
IMPORTS = "import numpy as np, paceline\ncomm = paceline.connect()\n"
TORCH = "import torch, torch.distributed as dist\n"
# For each Python example of a page: what it takes for granted, and what must be true after it.
SETTINGS = {
    "README.md": [("", "assert gradient.tolist() == [2.5] * 3")],
    "python.md": [
        ("", "assert x.tolist() == [2.5] * 3"),
        (
            "gradient = np.full(1, comm.rank)",
            "assert gradient == [6, 9][comm.rank % 2] and data.groups[1] == [1, 3, 5]",
        ),
    ],
    "pytorch.md": [(TORCH, "assert dist.get_world_size() == comm.size")],
    "elasticity.md": [
        (
            """
            weights, velocity = np.zeros(1), np.zeros(1)
            batch = lambda step: np.ones(6)
            gradient_of = lambda w, rows: (w - rows).sum(keepdims=True)
            """,
            "assert abs(weights[0] - 1) < 1e-2",
        ),
        (
            TORCH
            + """
batch = lambda step: (torch.ones(6, 1), torch.full((6, 1), 3.0))
model, loss_of = torch.nn.Linear(1, 1), torch.nn.functional.mse_loss
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
""",
            "assert abs(model(torch.ones(1)) - 3) < 1e-2",
        ),
        ("gradient, seen = np.ones(1), []\nupdate = seen.extend", "assert seen == [comm.size]"),
        ("", "assert comm.load('state') == 5"),
    ],
    "gpus.md": [None],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("code", "setting"),
    [
        pytest.param(code, setting, id=f"{page.name} {number}")
        for page in sorted(PAGES)
        for number, (code, setting) in enumerate(
            zip(blocks(page, "python"), SETTINGS.get(page.name, []), strict=True)
        )
    ],
)
def test_a_python_example_does_what_it_says(code, setting):
    if setting is None:
        pytest.skip("it needs a GPU")
    before, after = setting
    code = code.replace("until=10_000", "until=120").replace("\n...\n", "\nstate = 5\n")
    script = f"{IMPORTS}{textwrap.dedent(before)}\n{code}\n{after}"
    shape = ["-n", "2"] if TORCH in before else ["-n", "3", "--ranks-per-pod", "2"]
    job = finish([PACELINE, "run", *shape, "--", sys.executable, "-c", script])
    assert job.returncode == 0, job.stderr


def shell_lines():
    """Those that need no cluster and build nothing."""
    lines = {line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()}
    return sorted(line for line in lines if re.match(r"curl|paceline run|source <", line))


@pytest.mark.parametrize("line", shell_lines())
def test_a_shell_example_succeeds(line, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in "script.py", "train.py":
        (tmp_path / name).write_text(blocks(ROOT / "README.md", "python")[0])
    words = ["bash", "-c", line.replace("curl ", "curl --fail ")]
    if line.startswith("curl"):
        words = [PACELINE, "run", "-n", "2", "--", *words]
    path = f"{Path(PACELINE).parent}:{os.environ['PATH']}"
    done = finish(words, cwd=tmp_path, env={**os.environ, "PATH": path})
    assert done.returncode == 0, done.stderr


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)


def test_the_package_the_command_the_chart_and_the_samples_have_one_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert paceline.__version__ == version
    assert finish([PACELINE, "--version"]).stdout == f"paceline {version}\n"
    files = [*PAGES, *ROOT.glob("manifests/**/*.yaml"), ROOT / "charts/paceline/Chart.yaml"]
    text = "\n".join(file.read_text() for file in files)
    named = re.findall(
        r"(?:paceline(?:-examples)?:|^version: |^appVersion: )(\d+\.[\d.]*\d)", text, re.MULTILINE
    )
    assert set(named) == {version}, "run `make manifests`"


def test_bash_completes_commands_and_flags():
    script = f"source <({PACELINE} completions BASH); COMP_WORDS=(paceline run --tran); "
    script += 'COMP_CWORD=2; _paceline paceline --tran run; echo "${COMPREPLY[@]}"'
    assert finish(["bash", "-c", script]).stdout == "--transport\n"


@pytest.mark.parametrize(("hidden", "named"), [("cargo", "Rust 1.95"), ("cc", "a C compiler")])
def test_a_missing_prerequisite_is_named_in_a_line(hidden, named, tmp_path):
    (tmp_path / hidden).write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / hidden).chmod(0o755)
    variables = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "CC": "cc"}
    done = finish(["make", "--silent", "demo"], cwd=ROOT, env=variables)
    assert done.returncode and named in done.stderr.splitlines()[0] and not done.stdout
