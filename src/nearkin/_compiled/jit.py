"""The one place for compile options, and for the parts of Numba that are replaced to start sooner."""

import contextlib
import gc
import importlib
import os
import pickle
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import ffi
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from nearkin._compiled.cache import CachedCode

Function = TypeVar("Function", bound=Callable[..., Any])
Signature = tuple[numba.types.Type, ...]

# Each is called before a function is compiled, so that a front end can say why it waits.
compile_listeners: list[Callable[[], None]] = []

# A child could neither release these locks nor finish what another thread began under them, so a fork waits for both.
# The later is taken first, as the compiler does.
if hasattr(os, "register_at_fork"):
    for _lock in (ffi.lib._lock._lock, global_compiler_lock._lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(*, allocates: bool = False, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """Compile a function that Python calls: on first use, without the GIL, and cached on disk.

    Without ``allocates`` the function cannot create or return arrays, and pays for no reference counts.
    ``reorder_sums`` lets sums vectorise; it suits screens and moment sums, and keeps NaN and infinity tests.
    """
    return _decorator(CachedFunction, Compiler, allocates, reorder_sums)


def subroutine(
    *, inline: bool = False, allocates: bool = False, reorder_sums: bool = False
) -> Callable[[Function], Function]:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    options = {"no_cpython_wrapper": True, "forceinline": inline}
    return _decorator(_Subroutine, _SubroutineCompiler, allocates, reorder_sums, **options)


def machine_code(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """Return a function's code for arguments of exactly these types, which it then no longer checks.

    Numba takes several microseconds to tell the types of many arrays, which matters in a search for one query.
    """
    if not isinstance(function, CachedFunction):
        return function
    return function.compile(tuple(map(function.typeof_pyval, arguments)))


def functions() -> "dict[str, CachedFunction]":
    """Name each function that Python can call, so that one process can tell another what to compile."""
    package = importlib.import_module(__package__)
    found = pkgutil.walk_packages(package.__path__, f"{__package__}.")
    members = [member for each in found for member in vars(importlib.import_module(each.name)).values()]
    return {f"{each.__module__}.{each.__name__}": each for each in members if isinstance(each, CachedFunction)}


def _decorator(
    dispatcher: type, compiler: type, allocates: bool, reorder_sums: bool, **others: bool
) -> Callable[[Function], Function]:
    options = {
        "nopython": True,
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "_nrt": allocates,
        "fastmath": {"contract", "reassoc"} if reorder_sums else False,
        **others,
    }

    def decorate(function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        return cast(Function, dispatcher(function, targetoptions=options, pipeline_class=compiler))

    return decorate


class CachedFunction(CPUDispatcher):
    """Loads its machine code without waking the compiler, whose tables take longer to fill than a small job runs."""

    @global_compiler_lock
    def compile(self, signature: Signature) -> Callable[..., Any]:
        code = CachedCode(self.py_func, signature)
        if signature not in self.overloads and not self._load(code):
            for listener in compile_listeners:
                listener()
            with code.reserved(), _collector_paused():
                if not self._load(code):
                    super().compile(signature)
                    self._save(code, self.overloads[signature])
        return self.overloads[signature].entry_point

    def _compilation_chain_init_hook(self) -> None:
        """Numba reads every installed package's entry points here. The compiler does so too, if it is needed."""

    def _load(self, code: CachedCode) -> bool:
        if (payload := code.read()) is None:
            return False
        rtsys.initialize(self.targetctx)
        result = CompileResult._rebuild(self.targetctx, *pickle.loads(payload))
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        self.add_overload(result)
        return True

    def _save(self, code: CachedCode, result: CompileResult) -> None:
        if not result.library.has_dynamic_globals:  # Addresses hold only in this process.
            code.write(dumps(result._replace(type_annotation="")._reduce()))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The compiler makes millions of objects that live on, and the collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Subroutine(CPUDispatcher):
    """Compiled only as far as LLVM's intermediate form, which its callers link."""

    def get_call_template(self, args: Signature, kws: dict[str, Any]) -> Any:
        # Numba would compile it again for each constant argument. Once it is inlined, LLVM folds those anyway.
        if self.targetoptions["forceinline"]:
            with contextlib.suppress(numba.TypingError):  # It needs a constant, such as a vector's width.
                return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)
        return super().get_call_template(args, kws)

    def add_overload(self, result: CompileResult) -> None:
        # Callers look a function up by its entry point, so it needs one that is its own.
        result = self.overloads[tuple(result.signature.args)] = result._replace(entry_point=object())
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])


class _SubroutineCompiler(Compiler):
    def define_pipelines(self) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _LinkedLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


class _LinkedLibrary(JITCodeLibrary):
    """Numba would optimise and assemble each subroutine, and then do both again in each of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
