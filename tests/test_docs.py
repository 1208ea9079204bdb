"""The manual's commands run, and its links lead somewhere. Its queries have a test of their own."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from distprobe import capture, cli, generate, merge, tokens
from tests.workload.jobs import jsonl, sentences

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(
    rf"^\s*(?:\$ )?(?:distprobe (?=(?:{'|'.join(cli.COMMANDS)}) )"
    r"|(?:python|torchrun \S+) -m distprobe\.(\w+) )(.*)",
    re.MULTILINE,
)
ENTRYPOINTS = {"capture": capture, "generate": generate, "merge": merge, "tokens": tokens}
SMALL = ["train.max_steps=2", "train.batch_size=2"]
# What stands in the sandbox for the manual's placeholders, its long jobs and its several ranks.
STAND_INS = {
    "RUN": "runs/a",
    "$keys": "",
    "-- python": f"-- {shlex.quote(sys.executable)}",
    "-- torchrun --nproc_per_node=8": f"-- {shlex.quote(sys.executable)}",
    "max_steps=500 steps=0-:50": "max_steps=3 steps=0-:2",
    "ranks=0-3": "ranks=0-0",
    "steer runs/latest": "steer runs/live --timeout 0.01",
}
# Commands that need more than the sandbox has: a live job, the user's own model, or a download.
# Each must pass every check of its flags and keys, and then stop for this reason and no other.
STOPS = {
    "_target_": "cannot build model._target_=my.models.build",
    "model=hf": "cannot load the model distilgpt2",
    "steer ": "ranks 0 did not answer",
}
SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    model(torch.ones(3)).backward()
    optimizer.step()
"""


def commands():
    texts = [page.read_text().replace("\\\n", " ") for page in PAGES]
    found = [match.groups() for text in texts for match in COMMAND.finditer(text)]
    # A usage line has optional parts in brackets.
    return list(dict.fromkeys((entry, line) for entry, line in found if "[--" not in line))


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for seed, name in enumerate("ab"):
        keys = [f"run_dir={folder}/runs/{name}", f"train.seed={seed}", "merge=false"]
        assert capture.main([*SMALL, *keys, "probe.grads.directions=true"]) == 0
    (folder / "runs/latest").symlink_to("a")
    for name, run in (("good", "a"), ("bad", "b")):
        shutil.copytree(next(folder.glob(f"runs/{run}/checkpoints/step-*")), folder / name)
    assert cli.main(["manifest", str(folder / "good"), "--output", f"{folder}/good.json"]) == 0
    for copy in ("runs/one", "runs/four", "node0/run", "node1/run", "all/0", "all/1"):
        shutil.copytree(folder / "runs/a", folder / copy)
    shutil.copytree(folder / "runs/a", folder / "runs/live")
    record = folder / "runs/live/attempts/0000/rank-00000.json"
    record.write_text(record.read_text().replace('"finished"', '"running"'))
    dump = ["--format", "msprobe", "--output", f"{folder}/msprobe_dump"]
    assert cli.main(["export", f"{folder}/runs/a", *dump]) == 0
    (folder / "train.py").write_text(SCRIPT)
    (folder / "my_package").mkdir()
    (folder / "my_package/train.py").write_text(SCRIPT)
    (folder / "config.json").write_text(json.dumps({"dump_path": "dump", "grad_probe": {}}))
    (folder / "conf").mkdir()
    (folder / "conf/nightly.yaml").write_text("steps: 0-:10\n")
    # A folder of this name keeps the hub from being asked for the model.
    (folder / "distilgpt2").mkdir()
    for name in ("corpus.jsonl", "val.jsonl"):
        (folder / name).write_text(jsonl(sentences()), encoding="utf-8")
    for name in ("prompts.txt", "val.txt"):
        (folder / name).write_text("The for statement\n")
    assert tokens.main([f"data.path={folder}/corpus.jsonl", f"output={folder}/built"]) == 0
    shutil.copy(next(folder.glob("built/*.model")), folder / "spiece.model")
    (folder / "last.pt").touch()
    return folder


@pytest.fixture
def outcome(sandbox, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the sandbox. Gives whether it ended as it should, and stderr."""
    monkeypatch.chdir(shutil.copytree(sandbox, tmp_path / "here", symlinks=True))
    # `python -m` puts the working folder on the path.
    monkeypatch.syspath_prepend(Path.cwd())

    def outcome(entry, line):
        stop = next((reason for text, reason in STOPS.items() if text in line), None)
        for text, stand_in in STAND_INS.items():
            line = line.replace(text, stand_in)
        words = shlex.split(line, comments=True)
        if words[0] == "manifest":
            Path("good.json").unlink()
        if "data.path=tokens/" in words:
            Path("built").rename("tokens")
        if entry == "capture":
            shutil.rmtree("runs/one")
            words = ["merge=false", *([] if "--" in words else SMALL), *words]
        status = (ENTRYPOINTS[entry] if entry else cli).main(words)
        errors = capsys.readouterr().err
        if stop:
            return status == 2 and stop in errors, errors
        # A subcommand exits 1 for what it finds, such as a difference.
        return status in ((0,) if entry or words[0] == "run" else (0, 1)), errors

    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(("entry", "line"), commands())
def test_a_command_in_the_manual_runs(outcome, entry, line):
    as_expected, errors = outcome(entry, line)
    assert as_expected, errors


@pytest.mark.slow
@pytest.mark.parametrize("text", STOPS)
def test_a_command_that_cannot_run_here_fails_the_test_if_it_has_a_mistake(outcome, text):
    entry, line = next(command for command in commands() if text in command[1])
    mistake = "prompt_fle=x" if entry == "generate" else "steps=every"
    as_expected, errors = outcome(entry, f"{line} {mistake}")
    assert not as_expected, errors


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
