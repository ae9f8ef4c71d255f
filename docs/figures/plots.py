"""Draw the pictures of plots.md and lectures.md by running those pages' own examples."""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*!\[[^\]]*\]\(([^)]*)\))?", re.DOTALL)

for page in sys.argv[1:] or ["plots.md", "lectures.md"]:
    names = {}
    for code, image in EXAMPLE.findall((DOCS / page).read_text(encoding="utf-8")):
        exec(code, names)
        if image:
            plt.savefig(DOCS / image, dpi=90)
            plt.close("all")
            # A palette makes the file about a third of the size.
            small = Image.open(DOCS / image).convert("RGB").quantize(128, dither=Image.Dither.NONE)
            small.save(DOCS / image, optimize=True)
