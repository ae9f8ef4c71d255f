import io
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import nearkin
from nearkin.cli.app import app


@dataclass
class Result:
    out: str
    err: str

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.out))

    @property
    def cells(self):
        return pd.read_csv(io.StringIO(self.out), dtype=str, keep_default_na=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def words(line, more):
    return [*line.split(), *map(str, more)]


@pytest.fixture
def run():
    """Run a command in this process, and check its exit code."""

    def invoke(line, *more, code=0):
        result = CliRunner().invoke(app, words(line, more), catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return Result(result.stdout, result.stderr)

    return invoke


@pytest.fixture
def refused(run):
    """The message of a command that must exit with 2 and print no result."""

    def invoke(line, *more):
        result = run(line, *more, code=2)
        assert not result.out
        return result.err

    return invoke


@pytest.fixture
def shell():
    """Run a command as a process of its own."""

    def invoke(line, *more, code=0, stdin=None):
        command = [sys.executable, "-m", "nearkin", *words(line, more)]
        result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
        assert result.returncode == code, result.stderr
        return Result(result.stdout, result.stderr)

    return invoke


@pytest.fixture
def flats():
    """flats.csv and offers.csv: two numeric columns that fix the rent, and a name for each flat."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"flat": [f"{number:03}" for number in range(66)], "area": rng.uniform(20, 99, 66).round(2)})
    table["floor"] = rng.uniform(0, 9, 66).round(1)
    table["rent"] = (10 * table["area"] + 5 * table["floor"]).round(1)
    table[:60].to_csv("flats.csv", index=False)
    table[60:].drop(columns="rent").to_csv("offers.csv", index=False)
    return table


@pytest.fixture
def birds():
    """birds.csv and new.csv: the penguins, with every tenth held out."""
    table = nearkin.load_penguins()
    table.drop(table.index[::10]).to_csv("birds.csv", index=False)
    table[::10].drop(columns="species").to_csv("new.csv", index=False)
    return table
