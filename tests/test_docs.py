"""The manual's examples run and print what they say, and its links and lists are whole."""

import inspect
import re

import pytest

import jaxmap as jm
from jaxmap.cli.arguments import build
from jaxmap.model.coordinates import NAMED_MAPS
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(read(page))], ids=name_of)
@pytest.mark.slow
def test_examples(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    text, names = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # for a traceback's numbers
        exec(compile(lines_before + block[1], page, "exec"), names)
        printed = capsys.readouterr().out.splitlines()
        for promised in re.findall(r"# -> (.*)", block[1]):
            assert promised in printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", BLOCK.sub("", read(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_flag_is_described():
    flags = set(re.findall(r"--[a-z-]+", build()[1].format_help())) - {"--help"}
    assert flags == set(re.findall(r"--[a-z][a-z-]+", read("docs/command-line.md")))


def test_every_public_name_is_described():
    reference, coordinates = read("docs/reference.md"), read("docs/coordinates.md")
    assert [name for name in jm.__all__ if f"`jm.{name}" not in reference] == []
    options = list(inspect.signature(jm.fit_many).parameters)[2:]
    assert [name for name in options if f"`{name}`" not in reference] == []
    assert [name for name in NAMED_MAPS if f"`{name}`" not in coordinates] == []
