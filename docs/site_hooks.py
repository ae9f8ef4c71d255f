"""MkDocs hooks: the README is the front page and gives the menu, and the tutorial shows what it prints."""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
}


def with_outputs(markdown):
    """Run a page's examples in an empty folder, and put what each prints below it."""
    namespace = {"__name__": "__main__"}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def shown(example):
        language, code = example.groups()
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(code, "example", "exec"), namespace)
            output = stream.getvalue()
        else:
            shell = ["bash", "-euo", "pipefail", "-c", code]
            result = subprocess.run(shell, capture_output=True, text=True, env=environment)
            if result.returncode:
                raise RuntimeError(f"{code}\n{result.stderr}")
            output = result.stdout
        return f"{example[0]}\n\n```text\n{output.rstrip()}\n```" if output else example[0]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return EXAMPLE.sub(shown, markdown)


def on_config(config):
    manual = _as_page("README.md").partition("## Manual")[2]
    rows = re.findall(r"^\| ([^|]+) \| (\[.*) \|$", manual, re.MULTILINE)
    sections = [
        {title.capitalize(): [{name: page} for name, page in re.findall(r"\[(.+?)\]\((.+?)\)", links)]}
        for title, links in rows
    ]
    config.nav = [{"nearkin": "index.md"}, *sections, {"Licence": "licence.md"}]


def on_files(files, config):
    for source, name in OUTSIDE.items():
        files.append(File.generated(config, name, content=_as_page(source)))


def on_page_markdown(markdown, page, **_):
    return with_outputs(markdown) if page.file.src_uri == "tutorial.md" else _relinked(markdown, "../")


def _as_page(name):
    return _relinked((ROOT / name).read_text(encoding="utf-8"), "").replace("](docs/", "](")


def _relinked(markdown, up):
    for source, name in OUTSIDE.items():
        markdown = markdown.replace(f"]({up}{source}", f"]({name}")
    return markdown
