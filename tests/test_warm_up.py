"""The machine code in a wheel, and ``nearkin compile``."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import hatch_build
from benchmarks import bench_startup
from nearkin._compiled.jit import functions
from nearkin._compiled.simd import HAS_PAIR_PRODUCTS
from nearkin.cli.app import app
from nearkin.warm_up import processes

ROOT = Path(__file__).parents[1]
PROGRAM = """
import os, nearkin
from nearkin.cli.app import app
assert nearkin.__file__.startswith(os.getcwd())
for kind, *words in {}:
    exec(words[0]) if kind == "-c" else app(words[1:], standalone_mode=False)
"""


def python(program, folder, **settings):
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_a_wheel_works_away_from_the_checkout_and_its_first_jobs_compile_nothing(tmp_path):
    missing, installed, cache = tmp_path / "missing", tmp_path / "installed", tmp_path / "cache"
    missing.mkdir()
    for name in hatch_build.NOT_NEEDED_TO_COMPILE:
        (missing / f"{name}.py").write_text("raise ModuleNotFoundError('A build has no', __name__)")
    built = python(f"import hatch_build; hatch_build.build_wheel({str(tmp_path)!r})", ROOT, PYTHONPATH=str(missing))
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    assert (installed / "nearkin" / "_compiled" / "machine_code").exists(), built.stderr

    jobs = [*bench_startup.SMALL_JOBS.values(), ["-c", bench_startup.LARGE.format("nearkin")]]
    result = python(PROGRAM.format([list(map(str, each)) for each in jobs]), installed, NUMBA_CACHE_DIR=str(cache))
    assert "Accuracy on 69 birds" in result.stdout
    assert [path.name for path in cache.rglob("*.nbc")] == []


def test_a_source_distribution_holds_the_whole_package_and_no_stray_file(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__"))
    package = {path.relative_to(checkout).as_posix() for path in checkout.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    for stray in ("customers.csv", "src/nearkin/salaries.csv"):
        (checkout / stray).write_text("name,salary")
    python(f"import hatch_build; hatch_build.build_sdist({str(tmp_path)!r})", checkout)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed == package | {"pyproject.toml", "hatch_build.py", "README.md", "LICENSE", "PKG-INFO"}


def test_the_command_reaches_every_compiled_function(monkeypatch):
    files, warm_up = [], processes.warm_up
    monkeypatch.setattr(processes, "warm_up", lambda *jobs, **options: files.extend(warm_up(*jobs, **options)) or files)
    result = CliRunner().invoke(app, ["compile"], catch_exceptions=False)
    assert f"{len(files)} compiled functions are ready" in result.stderr
    missed = set(functions()) - {f"nearkin._compiled.{path.name.rsplit('.', 2)[0]}" for path in files}
    assert not missed or not HAS_PAIR_PRODUCTS  # The integer scans need AVX2.
