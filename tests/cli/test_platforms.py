"""Windows' ways with folders and pipes, through stand-ins."""

import errno
import io
import os
import sys
from pathlib import Path

import pytest
import typer.core

from nearkin._atomic import replacing_folder
from nearkin.cli.app import main


@pytest.fixture
def windows_replace(monkeypatch):
    def replace(source, target, real=os.replace):
        if Path(target).is_dir():
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


def test_results_take_the_place_of_an_empty_folder(windows_replace, folder):
    (folder / "out").mkdir()
    with replacing_folder(folder / "out") as draft:
        (draft / "part").write_text("results")
    assert [path.read_text() for path in folder.glob("*/part")] == [(folder / "out" / "part").read_text()]


def test_results_that_cannot_take_their_place_are_kept(windows_replace, folder):
    with (
        pytest.raises(OSError, match="The results are in") as error,
        replacing_folder(folder / "out") as draft,
    ):
        (draft / "part").write_text("results")
        (folder / "out" / "another").mkdir(parents=True)
    assert str(draft) in str(error.value) and (draft / "part").read_text() == "results"


def test_a_closed_pipe_ends_the_command_quietly(monkeypatch, capsys, folder):
    class ClosedPipe(io.BytesIO):
        def write(self, _):
            raise OSError(errno.EINVAL, "Invalid argument")

    (folder / "a.csv").write_text("x\n1\n2\n")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(ClosedPipe()))
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    with pytest.raises(SystemExit) as ending:
        main(["similar", "a.csv", "--like", "x=1"])
    assert ending.value.code == 1 and not capsys.readouterr().err


def test_a_star_is_not_expanded_into_file_names(monkeypatch):
    given = {}
    monkeypatch.setattr(typer.core.TyperGroup, "main", lambda *_, **options: given.update(options))
    main(["--version"])
    assert given["windows_expand_args"] is False
