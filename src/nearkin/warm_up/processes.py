"""Run the jobs in processes, since one process compiles one function at a time.

Libraries are imported only inside functions: a worker must first learn its CPU and its number of threads.
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

Task = TypeVar("Task")

# Each takes some hundreds of megabytes, and more would only wait for each other's code.
_MOST_WORKERS = 6


class MachineCode(NamedTuple):
    """What some jobs ran, and where it is cached."""

    variants: set[bytes]  # Each is a function's full name and a signature, pickled, since signatures import Numba.
    files: set[Path]


def warm_up(jobs: Sequence[Callable[[], None]], *, portable: bool = False) -> set[Path]:
    """Fill the cache with what the jobs use, and return those files.

    With ``portable``, the same is then compiled for each level of x86-64, though this CPU may be unable to run it.
    """
    variants, files = _in_workers(_run, jobs, {})
    if portable:
        from nearkin._compiled.cpus import current_target, portable_targets

        for target in portable_targets(current_target().triple):
            settings = {"NUMBA_CPU_NAME": target.name, "NUMBA_CPU_FEATURES": target.features}
            files |= _in_workers(_compile, sorted(variants), settings).files
    return files


def _in_workers(work: Callable[[Task], MachineCode], tasks: Sequence[Task], settings: dict[str, str]) -> MachineCode:
    from joblib import cpu_count

    count = min(cpu_count(), _MOST_WORKERS, len(tasks))
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _configure, (settings,)) as pool:
        variants, files = zip(*pool.map(work, tasks), strict=True)
    return MachineCode(set().union(*variants), set().union(*files))


def _configure(settings: dict[str, str]) -> None:
    # The workers fill the cores already, and idle threads would spin.
    os.environ.update(settings, OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


def _run(job: Callable[[], None]) -> MachineCode:
    job()
    return _in_use()


def _compile(variant: bytes) -> MachineCode:
    from nearkin._compiled.inventory import functions

    name, signature = pickle.loads(variant)
    functions()[name].compile(signature)
    return _in_use()


def _in_use() -> MachineCode:
    from nearkin._compiled.cache import files_in_use
    from nearkin._compiled.inventory import functions

    variants = {(name, signature) for name, function in functions().items() for signature in function.overloads}
    return MachineCode(set(map(pickle.dumps, variants)), files_in_use)
