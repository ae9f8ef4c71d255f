"""The manual's examples run, its links lead somewhere, and its reference is current."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from docs import build_api
from docs.site_hooks import EXAMPLE, with_outputs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "src").rglob("*.py"))
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text(encoding="utf-8"))]


def text_of(path):
    return path.read_text(encoding="utf-8")


def module_of(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [each for each in WITH_EXAMPLES if each.stem != "tutorial"], ids=lambda page: page.name
)
def test_examples_in_pages_run(page, empty_folder):
    with_outputs(text_of(page))


@pytest.mark.slow
def test_the_site_builds_and_its_tutorial_shows_what_it_prints(tmp_path, empty_folder):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path / "site")))
    assert "Query 0: prediction" not in text_of(ROOT / "docs" / "tutorial.md")
    assert "Query 0: prediction" in text_of(tmp_path / "site" / "tutorial" / "index.html")
    assert "Glossary" in text_of(tmp_path / "site" / "contributing" / "index.html")


@pytest.mark.parametrize("source", [each for each in SOURCES if ">>>" in text_of(each)], ids=module_of)
def test_examples_in_docstrings_give_what_they_show(source, empty_folder):
    """The docstrings come from the source, since doctest would pass over a class whose module is ``nearkin``."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    names = vars(importlib.import_module(module_of(source)))
    for node in ast.walk(ast.parse(text_of(source))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            runner.run(doctest.DocTestParser().get_doctest(text, names, source.name, str(source), 0))
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", EXAMPLE.sub("", text_of(page))):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in text_of(PAGES[0])]


def test_the_table_of_methods_names_real_code():
    places = re.findall(r"`(\w+(?:/\w+)*)\.py:([\w.]+)`", text_of(ROOT / "docs" / "methods.md"))
    assert len(places) > 20
    for path, name in places:
        member = importlib.import_module(f"nearkin.{path.replace('/', '.')}")
        for part in name.split("."):
            member = getattr(member, part)


def test_the_api_reference_is_current():
    assert text_of(build_api.PAGE) == build_api.build(), "Run: python -m docs.build_api"
