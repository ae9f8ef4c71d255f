"""Run the jobs in several processes, since one process compiles only one function at a time.

Numba and NumPy read their settings from the environment when they are imported. A worker process must set those
first, so this module imports them only inside functions.
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

Task = TypeVar("Task")

# Each worker takes some hundreds of megabytes, and any more would only wait for each other's code.
_MAX_WORKERS = 6


class MachineCode(NamedTuple):
    """The compiled functions that some jobs ran, and the files in which their code is cached.

    Each variant is a function's full name with one signature. It is pickled, because opening a signature imports Numba.
    """

    variants: set[bytes]
    files: set[Path]


def warm_up(jobs: Sequence[Callable[[], None]], *, portable: bool = False) -> set[Path]:
    """Fill the cache with the code that the jobs use, and return the files that hold it.

    With ``portable``, the same functions are then compiled for each level of x86-64. They are not run, since this CPU
    may lack their instructions.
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

    count = min(cpu_count(), _MAX_WORKERS, len(tasks))
    fresh_processes = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, fresh_processes, initializer=_set_environment, initargs=(settings,)) as pool:
        variants, files = zip(*pool.map(work, tasks), strict=True)
    return MachineCode(set().union(*variants), set().union(*files))


def _set_environment(settings: dict[str, str]) -> None:
    # The workers fill the cores already, and idle threads would spin.
    os.environ.update(settings, OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


def _run(job: Callable[[], None]) -> MachineCode:
    job()
    return _code_in_use()


def _compile(variant: bytes) -> MachineCode:
    from nearkin._compiled.jit import functions

    name, signature = pickle.loads(variant)
    functions()[name].compile(signature)
    return _code_in_use()


def _code_in_use() -> MachineCode:
    from nearkin._compiled.cache import files_in_use
    from nearkin._compiled.jit import functions

    variants = {(name, signature) for name, function in functions().items() for signature in function.overloads}
    return MachineCode(set(map(pickle.dumps, variants)), files_in_use)
