"""Which machine code a CPU may run: its own, or that of the x86-64 level whose registers it has."""

from typing import NamedTuple

from numba.core.registry import cpu_target

_V3 = "avx avx2 bmi bmi2 crc32 cx16 f16c fma lzcnt movbe popcnt sahf sse3 sse4.1 sse4.2 ssse3 xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"


class Target(NamedTuple):
    """What LLVM compiles for."""

    triple: str
    name: str
    features: str


def current_target() -> Target:
    """The CPU that Numba compiles for, which need not be the host."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())


def portable_targets(triple: str) -> list[Target]:
    """Levels that cover the x86-64 CPUs of the last ten years between them."""
    levels = {"x86-64-v3": _V3, "x86-64-v4": _V4} if triple.startswith("x86_64") else {}
    return [Target(triple, name, ",".join(f"+{each}" for each in needs.split())) for name, needs in levels.items()]


def runnable_targets(target: Target) -> list[Target]:
    """The targets whose code may stand in for this one's, best first.

    Having the instructions is not enough: the width of a panel is compiled in, and follows the registers.
    """
    enabled = set(target.features.split(","))
    return [target] + [
        level
        for level in portable_targets(target.triple)
        if enabled.issuperset(level.features.split(",")) and register_file(level) == register_file(target)
    ]


def register_file(target: Target) -> tuple[int, int, bool]:
    """Float32 lanes per register, the number of registers, and whether one instruction multiplies 16-bit pairs."""
    enabled = set(target.features.split(","))
    if "+avx512f" in enabled:
        return 16, 32, "+avx512bw" in enabled
    if "+avx" in enabled:
        return 8, 16, "+avx2" in enabled
    return 4, 32 if target.triple.startswith(("aarch64", "arm64")) else 16, False
