"""Run every ``bench_*.py``, or the named ones, each in a process of its own: python -m benchmarks search loess"""

import subprocess
import sys
from pathlib import Path

available = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
if unknown := set(sys.argv[1:]) - set(available):
    sys.exit(f"No benchmark named {', '.join(sorted(unknown))}. Choose from: {', '.join(available)}.")
failed = [
    name
    for name in sys.argv[1:] or available
    if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=False).returncode
]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
