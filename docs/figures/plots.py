"""Draw the pictures of docs/plots.md by running that page's own examples."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*!\[[^\]]*\]\(([^)]*)\))?", re.DOTALL)

names = {}
for code, image in EXAMPLE.findall((DOCS / "plots.md").read_text(encoding="utf-8")):
    exec(code, names)
    if image:
        plt.savefig(DOCS / image, dpi=90)
        Image.open(DOCS / image).convert("RGB").quantize(128, dither=Image.Dither.NONE).save(
            DOCS / image, optimize=True
        )
