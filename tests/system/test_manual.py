"""The manual's links, job files and commands. Its guides are followed as they are written."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from support import binding
from support.processes import ROOT, RUMOR
from support.sites import Sites

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The changelog shows commands of earlier releases too.
CURRENT = [page for page in PAGES if page.name != "CHANGELOG.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OFFLINE = ("plan", "topology", "grid")


def blocks(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def guide(name, language):
    return blocks(ROOT / f"docs/guides/{name}.md", language)


def prose(page):
    return FENCED.sub("", page.read_text())


def commands(page, program):
    """The words after the program's name, in shell blocks and in the text."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in lines + re.findall(r"`([^`\n]+)`", prose(page)):
        for found in re.findall(rf"(?:^|[ (]){program} ([^|&;#)<>]*)", line):
            if words := found.partition(" -- ")[0].split():
                yield words


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert len(links) > 100
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)


def test_every_command_and_flag_exists(rumor):
    used = {}
    for page in CURRENT:
        for name, *words in commands(page, "rumor"):
            if name.isalpha() and name.islower():
                flags = (word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word))
                used.setdefault(name, set()).update(flags)
    assert {"run", "serve", "submit", "join"} <= used.keys()
    for name, flags in used.items():
        assert flags <= set(re.findall(r"--?[a-z][\w-]*", rumor(name, "--help").stdout)), name


def test_every_make_target_exists():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("mk/*.mk")])
    words = (command[0] for page in CURRENT for command in commands(page, "make"))
    named = {word for word in words if re.fullmatch(r"[a-z][a-z0-9-]+", word)}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([a-z0-9-]+):", rules, re.MULTILINE))


def test_every_job_file_is_accepted(rumor, tmp_path):
    jobs = [text for page in CURRENT for text in blocks(page, "yaml") if text.startswith("name:")]
    assert len(jobs) > 3
    for text in jobs:
        (tmp_path / "job.yaml").write_text(text)
        assert text.split()[1] in rumor("plan", "job.yaml").stdout


def test_the_commands_that_need_no_coordinator_run(processes):
    shown = [words for page in CURRENT for words in commands(page, "rumor") if words[0] in OFFLINE]
    # Others stand for the reader's own files, or name only a flag.
    whole = [
        words
        for words in shown
        if any((ROOT / word).is_file() or word.isdigit() for word in words[1:])
        and not any(re.fullmatch(r"\w+\.(yaml|json)", word) for word in words)
    ]
    assert {words[0] for words in whole} == set(OFFLINE)
    for words in whole:
        assert processes.run([RUMOR, *shlex.split(" ".join(words))], cwd=ROOT).stdout


@pytest.fixture
def shell(tmp_path):
    """The environment of a reader who has installed Rumor and saved the guide's script."""
    binding.require()
    pytest.importorskip("torch")
    (script,) = guide("port-a-script", "python")
    (tmp_path / "train.py").write_text(script)
    folders = [RUMOR.parent, Path(sys.executable).parent, os.environ["PATH"]]
    return binding.ENV | {"PATH": ":".join(map(str, folders)), "CUDA_VISIBLE_DEVICES": ""}


def assert_has_learnt_to_sum(folder):
    import torch

    weight = torch.load(folder / "model.pt")["weight"]
    torch.testing.assert_close(weight, torch.ones(1, 32), atol=0.1, rtol=0)


def test_porting_a_script(processes, shell, tmp_path):
    (run,) = guide("port-a-script", "sh")
    processes.run(["bash", "-ec", run], env=shell, timeout=240)
    assert_has_learnt_to_sum(tmp_path)
    assert (tmp_path / "runs/first/model.safetensors").exists()


def test_several_machines_and_asking_what_happened(processes, shell, tmp_path):
    serve, submit, follow = guide("several-machines", "sh")
    (job,) = guide("several-machines", "yaml")
    (tmp_path / "job.yaml").write_text(job)
    with Sites(processes) as sites:
        head, other = sites.host("head"), sites.host("other", nat=True)
        head.start(["bash", "-ec", serve], "serve", shell).wait_for_log("listening on")
        line = head.run(["bash", "-ec", submit], env=shell).stdout.splitlines()[-1]
        (shown,) = guide("several-machines", "text")
        assert re.sub(r"=\S+", "", line).split() == re.sub(r"=\S+", "", shown).split()
        machines = [host.start(["bash", "-ec", line], "join", shell) for host in (head, other)]
        admin = shell | {"RUMOR_TOKEN": (tmp_path / "admin-token").read_text().strip()}
        head.run(["bash", "-ec", follow], env=admin, timeout=240)
        assert [machine.wait() for machine in machines] == [0, 0]
        (ask,) = guide("slow-or-failed", "sh")
        said = head.run(["bash", "-ec", ask], env=admin).stdout
        result = json.loads(head.run([RUMOR, "wait", "first", "--json"], env=admin).stdout)[
            "result"
        ]
    assert result["workersFinished"] == 2
    assert re.search(r"^.*step.*,loss\b", said, re.MULTILINE)
    assert_has_learnt_to_sum(tmp_path)
