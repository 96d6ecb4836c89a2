"""The manual's examples run, its links lead somewhere, and it names one version.

A page shows an example in up to three kinds of code block:

- A `python` block is a whole program, and its first line is a comment with the name of its file.
- An `sh` block is run in a folder that holds the page's programs.
- A `text` block right after that has lines which the commands must print, in any order. In those
  lines, `...` stands for any text.

Commands that need a cluster, a build or a GPU are only checked for what they refer to.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jsonschema
import paceline
import pytest
import yaml
from jobs import PACELINE, ROOT, TIME_LIMIT, finish, python_with_torch

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# Its first command hangs on purpose, and the others inspect that job.
STUCK_JOB_PAGE = ROOT / "docs/troubleshooting.md"
# With these, `--replace-gloo` and the standby meet a real Python. Other pages get a forked one.
REAL_PAGES = "ddp.md", "elasticity.md"
NOT_RUN = re.compile(r"\b(kubectl|helm|docker|make|pip|cargo)\b|gpu\.py")
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")


class Example(NamedTuple):
    page: Path
    commands: str
    output: str

    def missing_from(self, printed):
        """The lines of the documented output that were not printed."""

        def is_printed(line):
            # Under torchrun, two ranks' lines can run together, so a match may end within a line.
            return re.search(".*".join(map(re.escape, line.split("..."))) + r"(?!\d)", printed)

        return [line for line in self.output.splitlines() if not is_printed(line)]


def all_blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in all_blocks(page) if kind == language]


def files(page):
    return {name[1]: text for _, text in all_blocks(page) if (name := FILE_NAME.match(text))}


def examples(page):
    found = all_blocks(page)
    return [
        Example(page, text, after if next_kind == "text" else "")
        for (kind, text), (next_kind, after) in zip(found, [*found, ("", "")][1:], strict=True)
        if kind == "sh"
    ]


def runnable(page):
    return [example for example in examples(page) if not NOT_RUN.search(example.commands)]


@pytest.fixture
def folder():
    """Sockets are made in it, and pytest's own folders have too long a path for those."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def prepare(page, folder):
    """Saves the page's files, and returns the options for a shell in which to follow the page."""
    (folder / "examples").symlink_to(ROOT / "examples")
    for name, text in files(page).items():
        (folder / name).write_text(text)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    # With a TMPDIR of its own, `paceline status` cannot find the job of another test.
    variables = {**os.environ, "PATH": path, "TMPDIR": str(folder)}
    if page.name not in REAL_PAGES and any("import torch" in text for text in files(page).values()):
        # This Python has imported torch already, so a standby has nothing to add.
        (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(python_with_torch())} "$@"')
        (folder / "python").chmod(0o755)
        variables["PACELINE_STANDBY"] = "0"
    return {"cwd": folder, "env": variables}


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page.name} {number}")
        for page in MANUAL
        if page != STUCK_JOB_PAGE
        for number, example in enumerate(runnable(page))
    ],
)
def test_an_example_prints_what_its_page_shows(example, folder):
    done = finish(["bash", "-ec", example.commands], **prepare(example.page, folder))
    printed = done.stdout + done.stderr
    assert (done.returncode, example.missing_from(printed)) == (0, []), printed


def test_the_stuck_job_is_explained_as_its_page_shows(folder):
    start, *inspections = runnable(STUCK_JOB_PAGE)
    options = prepare(STUCK_JOB_PAGE, folder)
    job = subprocess.Popen(["bash", "-c", f"exec {start.commands}"], **options)
    try:
        for example in inspections:
            deadline = time.monotonic() + 60
            while True:
                done = finish(["bash", "-ec", example.commands], **options)
                printed = done.stdout + done.stderr
                if done.returncode == 0 and not example.missing_from(printed):
                    break
                assert job.poll() is None and time.monotonic() < deadline, printed
                time.sleep(0.2)
    finally:
        job.send_signal(signal.SIGINT)
        job.wait(TIME_LIMIT)
    assert (folder / "paceline-trace.json").exists()


def test_every_python_block_is_a_program_that_its_page_runs():
    for page in MANUAL:
        commands = "".join(blocks(page, "sh")).split()
        for code in blocks(page, "python"):
            name = FILE_NAME.match(code)
            assert name and name[1] in commands, (page, code)
            compile(code, name[1], "exec")


def test_every_output_follows_a_command_that_is_run():
    for page in MANUAL:
        checked = [example.output for example in runnable(page) if example.output]
        assert checked == blocks(page, "text"), page


def flags_of(subcommand):
    done = finish([PACELINE, subcommand, "--help"])
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"--[a-z-]+", done.stdout))


def test_commands_that_are_not_run_refer_to_real_files_targets_and_flags():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for page in MANUAL:
        for commands in filter(NOT_RUN.search, blocks(page, "sh")):
            assert finish(["bash", "-n", "-c", commands]).returncode == 0, commands
            commands = re.sub(r" # .*", "", commands)
            for path in re.findall(r"(?<= )(?:charts|e2e|examples|manifests)/\S+", commands):
                assert (ROOT / path).exists(), (page, path)
            for name in re.findall(r"(?<= )\w+\.(?:py|yaml)\b", commands):
                assert name in files(page), (page, name)
            for target in re.findall(r"^make (\S+)", commands, re.MULTILINE):
                assert target in targets, (page, target)
            for subcommand, words in re.findall(r"^paceline (\w+)(.*)", commands, re.MULTILINE):
                flags = re.findall(r"--[a-z-]+", words.partition(" -- ")[0])
                assert set(flags) <= flags_of(subcommand), (page, words)


@pytest.fixture(scope="module")
def spec_schema():
    """The schema of a CollectiveJob's spec. As in `kubectl apply`, unknown fields are errors."""
    documents = yaml.safe_load_all((ROOT / "charts/paceline/templates/crds.yaml").read_text())
    [crd] = (each for each in documents if each["spec"]["names"]["kind"] == "CollectiveJob")
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    schema["additionalProperties"] = False
    schema["properties"]["groups"]["additionalProperties"]["additionalProperties"] = False
    return schema


def test_every_manifest_is_a_valid_collective_job(spec_schema):
    jobs = [yaml.safe_load(text) for page in MANUAL for text in blocks(page, "yaml")]
    assert jobs
    for job in jobs:
        assert (job["apiVersion"], job["kind"]) == ("paceline.dev/v1alpha1", "CollectiveJob")
        jsonschema.validate(job["spec"], spec_schema)
        assert job["spec"]["template"]["spec"]["containers"][0]["command"]


def test_the_settings_page_has_every_field_and_every_flag(spec_schema):
    named = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/settings.md").read_text()))
    assert set(spec_schema["properties"]) <= named
    # The page gives `--pods` in its short form, and the others are not settings of the job.
    expected = flags_of("run") - {"--pods", "--help", "--log"}
    assert {name for name in named if name.startswith("--")} == expected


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
