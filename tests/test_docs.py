"""The manual's commands run, and its links lead somewhere. Its queries have a test of their own."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from distprobe import capture, cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(
    rf"^\s*(?:\$ )?(?:distprobe (?=(?:{'|'.join(cli.COMMANDS)}) )"
    r"|(?:python|torchrun \S+) -m distprobe\.(\w+) )(.*)",
    re.MULTILINE,
)
SMALL = ["train.max_steps=2", "train.batch_size=2"]
# Commands that need more than the sandbox has: several ranks or nodes, a live job, the user's own
# code or data, or a download. Their flags and keys are still checked.
ELSEWHERE = re.compile(
    r"ranks=|parallel=fsdp_tp|model=hf|_target_|my_package|--config-dir|workload=ops|data\.path"
    r"|max_steps=500|^steer|node0|all/|runs/one|msprobe_dump|DUMP_PATH"
)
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
        assert capture.main([*SMALL, *keys]) == 0
    (folder / "runs/latest").symlink_to("a")
    for name, run in (("good", "a"), ("bad", "b")):
        shutil.copytree(next(folder.glob(f"runs/{run}/checkpoints/step-*")), folder / name)
    assert cli.main(["manifest", str(folder / "good"), "--output", f"{folder}/good.json"]) == 0
    (folder / "train.py").write_text(SCRIPT)
    (folder / "config.json").write_text(json.dumps({"dump_path": "dump", "grad_probe": {}}))
    (folder / "conf").mkdir()
    (folder / "conf/nightly.yaml").write_text("steps: 0-:10\n")
    return folder


@pytest.mark.parametrize(("entry", "line"), commands())
def test_a_command_in_the_manual_runs(sandbox, tmp_path, monkeypatch, capsys, entry, line):
    monkeypatch.chdir(shutil.copytree(sandbox, tmp_path / "here", symlinks=True))
    words = shlex.split(line.replace("RUN", "runs/a").replace("$keys", ""), comments=True)
    here = not ELSEWHERE.search(line)
    if entry is None:
        if words[0] == "manifest":
            Path("good.json").unlink()
        status, errors = cli.main(words), capsys.readouterr().err
        assert status in (0, 1) or (not here and "--help" not in errors), errors
        return
    main = importlib.import_module(f"distprobe.{entry}").main
    if not here:
        words = ["--cfg", "job", *words]
    elif entry == "capture":
        words = ["merge=false", *([] if "--" in words else SMALL), *words]
    assert main(words) == 0, capsys.readouterr().err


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
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
