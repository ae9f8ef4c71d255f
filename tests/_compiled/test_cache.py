"""The compile cache, on a copy of the package with one small function of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nearkin
from nearkin._compiled import cache
from nearkin._compiled.cpus import current_target, runnable_targets

HELPER = "from nearkin._compiled.jit import subroutine\n\n@subroutine()\ndef step(x):\n    return x + {}\n"
ENTRY = """from nearkin._compiled.jit import compiled
from nearkin._compiled.helper import step

@compiled()
def entry(x):
    return step(x)
"""
PROGRAM = """
import os, sys
exec(os.environ.get("PRELUDE", ""))
from nearkin._compiled.entry import entry
answers = [entry(eval(each)) for each in sys.argv[1:]]
print(*["compiled"] * sum(entry.stats.cache_misses.values()), *answers)
"""
OTHER_VERSIONS = """
import llvmlite, numba
from unittest.mock import patch
from nearkin._compiled.cache import CachedCode
from nearkin._compiled.entry import entry

code = CachedCode(entry.py_func, (numba.int64,))
for library, name in [(numba, "__doc__"), (numba, "__version__"), (llvmlite, "__version__")]:
    with patch.object(library, name, "0.1"):
        print(code.read() is not None, end=" ")
"""


class Install:
    def __init__(self, folder):
        self.folder, self.compiled = folder, folder / "nearkin" / "_compiled"
        caches = shutil.ignore_patterns("__pycache__", "machine_code")
        shutil.copytree(Path(nearkin.__file__).parent, folder / "nearkin", ignore=caches)
        (self.compiled / "helper.py").write_text(HELPER.format(1))
        (self.compiled / "entry.py").write_text(ENTRY)

    def start(self, *values, **settings):
        env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | settings
        env.update(HOME=str(self.folder / "home"), XDG_CACHE_HOME=str(self.folder / "home"))
        command = [sys.executable, "-B", "-c", PROGRAM, *values]
        return subprocess.Popen(command, cwd=self.folder, env=env, stdout=subprocess.PIPE, text=True)

    def run(self, *values, **settings):
        return self.start(*values, **settings).communicate()[0].strip()


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


@pytest.mark.slow
def test_a_damaged_cache_or_a_changed_helper_compiles_again(install):
    assert install.run("1") == "compiled 2"
    (cached,) = install.compiled.glob("__pycache__/*.nbc")
    cached.write_bytes(cached.read_bytes()[:300])
    assert [install.run("1"), install.run("1")] == ["compiled 2", "2"]
    (install.compiled / "helper.py").write_text(HELPER.format(5))
    assert install.run("1") == "compiled 6"


@pytest.mark.slow
def test_shipped_code_serves_only_the_cpu_and_the_libraries_that_it_was_made_for(install):
    assert install.run("1") == "compiled 2"
    (install.compiled / "__pycache__").rename(install.compiled / "machine_code")
    assert install.run("1", NUMBA_CACHE_DIR=str(install.folder / "elsewhere")) == "2"
    assert install.run("1", NUMBA_CPU_NAME="generic") == "compiled 2"
    assert install.run(PRELUDE=OTHER_VERSIONS) == "True False False"


@pytest.mark.slow
def test_four_processes_on_a_cold_cache_share_the_work_and_do_not_cross_their_writes(install):
    processes = [install.start(*values) for values in [("1", "0.5"), ("0.5", "1")] * 2]
    outputs = [process.communicate()[0] for process in processes]
    assert [each.replace("compiled", "").split() for each in outputs] == [["2", "1.5"], ["1.5", "2"]] * 2
    assert "".join(outputs).count("compiled") == 2
    assert install.run("0.5", "1") == "1.5 2"


@pytest.mark.slow
def test_a_read_only_install_caches_at_home_or_not_at_all(install):
    # A file in a folder's place stops even root, whom permissions do not.
    (install.compiled / "__pycache__").touch()
    (install.folder / "home").touch()
    assert install.run("1") == "compiled 2"
    (install.folder / "home").unlink()
    assert [install.run("1"), install.run("1")] == ["compiled 2", "2"]


FORK = """
import signal, threading, time
from llvmlite.binding import ffi
from nearkin._compiled import jit
from nearkin._compiled.entry import entry

def linger():
    is_inside.set()
    time.sleep(0.2)

def use_llvm():
    with ffi.lib._lock:
        linger()

jit.compile_listeners.append(linger)
for work in (lambda: entry(1), use_llvm):
    is_inside = threading.Event()
    threading.Thread(target=work).start()
    is_inside.wait()
    if not os.fork():
        signal.alarm(300)
        os._exit(entry(1) + int(entry(1.0)))
    print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ", flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile_and_load(install):
    assert install.run(PRELUDE=FORK) == "4 4 compiled"


@pytest.mark.slow
def test_portable_code_serves_another_cpu_of_the_same_level(install):
    if not (levels := runnable_targets(current_target())[1:]):
        pytest.skip("needs an x86 CPU with AVX2")
    (install.folder / "job.py").write_text("def run():\n    from nearkin._compiled.entry import entry\n    entry(1)\n")
    prelude = "import job; from nearkin.warm_up.processes import warm_up; print(len(warm_up([job.run], portable=True)))"
    assert install.run(PRELUDE=prelude) == "3"
    assert install.run("1", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=levels[0].features) == "2"


def test_siblings_are_imported_in_the_one_form_that_the_digest_follows():
    sources = list((Path(nearkin.__file__).parent / "_compiled").rglob("*.py"))
    assert len(sources) > 5
    assert not [path.name for path in sources if "nearkin._compiled import" in path.read_text()]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="Windows has no modes.")
def test_code_is_loaded_only_from_an_absolute_folder_that_others_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    own = Path(cache.__file__).parent / "__pycache__"
    for unusable in ("", "relative"):
        monkeypatch.setenv("XDG_CACHE_HOME", unusable)
        assert all(folder == own or folder.is_relative_to(tmp_path) for folder in cache._folders())
    (folder := tmp_path / "cache" / "nearkin").mkdir(parents=True)
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", str(folder.parent))
    assert cache._folders() == [folder]
    for shared in (folder, folder.parent):
        shared.chmod(0o777)
        assert cache._folders() == []
        shared.chmod(0o755)
