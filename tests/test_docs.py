"""The manual's examples run, its links lead somewhere, and its reference is current."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "src").rglob("*.py"))
EXAMPLE = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(path):
    return path.read_text(encoding="utf-8")


def module_of(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("page", [each for each in PAGES if EXAMPLE.search(text_of(each))], ids=lambda page: page.name)
def test_examples_in_pages_run(page, empty_folder):
    namespace = {"__name__": "__main__"}
    for language, code in EXAMPLE.findall(text_of(page)):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            result = subprocess.run(["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True)
            assert result.returncode == 0, f"{code}\n{result.stderr}"


@pytest.mark.parametrize("module", [module_of(each) for each in SOURCES if ">>>" in text_of(each)])
def test_examples_in_docstrings_give_what_they_show(module, empty_folder):
    failed, attempted = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", EXAMPLE.sub("", text_of(page))):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])]


def test_the_table_of_methods_names_real_code():
    places = re.findall(r"`(\w+(?:/\w+)*)\.py:([\w.]+)`", text_of(ROOT / "docs" / "methods.md"))
    assert len(places) > 20
    for path, name in places:
        member = importlib.import_module(f"nearkin.{path.replace('/', '.')}")
        for part in name.split("."):
            member = getattr(member, part)


def test_the_api_reference_is_current():
    assert text_of(build_api.PAGE) == build_api.build(), "Run: python -m docs.build_api"
