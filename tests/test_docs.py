"""Run each page's code as a reader would: top to bottom, in an empty folder. The manual's build runs the tutorials."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import matplotlib
import pytest
from matplotlib import pyplot as plt

from simvi_mo.cli import main
from simvi_mo.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(python|bash|sh|shell|console)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|&& |\$ |/)simvi-mo ([^&|;#\n]+)", re.MULTILINE)


def blocks(page):
    """Yield each block's language and code, padded so that tracebacks give the page's own line numbers."""
    text = page.read_text("utf-8")
    for found in FENCE.finditer(text):
        code = re.sub(f"(?m)^{found[1]}", "", found[3])
        yield found[2], "\n" * text.count("\n", 0, found.start(3)) + code


def run_command(arguments):
    """Check the options, and run the command unless it needs the reader's own files or is the demo."""
    if {"--help", "--version"} & set(arguments):
        return
    args = build_parser().parse_args(arguments)
    files = [
        getattr(args, name, None) for name in ("model", "input", "samples", "table", "genome", "gtf", "coordinates")
    ]
    if arguments[0] != "demo" and all(file.exists() for file in files if file):
        assert main([*arguments, "--traceback"]) == 0


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda p: str(p.relative_to(ROOT)))
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    # No page shows what training gives. The tutorials do, and train in full.
    monkeypatch.setattr("simvi_mo.vae.plan._MIN_STEPS", 20)
    # A real module, as dataclasses look theirs up.
    module = ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), vars(module))
            plt.close("all")
        else:
            for line in COMMAND.findall(code.replace("\\\n", " ")):
                run_command(shlex.split(line))


def test_every_tutorial_has_code_and_is_in_the_manual():
    index = (ROOT / "docs" / "index.md").read_text("utf-8")
    for tutorial in ROOT.glob("tutorials/*.md"):
        assert any(language == "python" for language, _ in blocks(tutorial))
        assert f"tutorials/{tutorial.stem}\n" in index
        assert (
            (ROOT / "docs" / "tutorials" / f"{tutorial.stem}.tutorial")
            .read_text("utf-8")
            .endswith(f"/{tutorial.name}\n")
        )
        # The build would show any other fence without running it.
        assert all(
            not found[1] and found[2] in ("python", "bash") for found in FENCE.finditer(tutorial.read_text("utf-8"))
        )


def test_the_manual_names_only_options_that_exist(capsys):
    for command in ("demo", "run", "apply", "effects", "plugins", "new-plugin"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    named = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs" / "cli.md").read_text("utf-8")))
    assert named
    assert named <= known
