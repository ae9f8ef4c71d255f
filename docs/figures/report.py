"""Photograph the top of the penguins report with headless Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

import nearkin

IMAGE = Path(__file__).resolve().parents[1] / "images" / "report.png"

X = nearkin.load_penguins()
y = X.pop("species")
with tempfile.TemporaryDirectory() as folder:
    page = Path(folder) / "report.html"
    nearkin.write_report(X, y, page, source="penguins.csv")
    options = ["--headless", "--hide-scrollbars", "--window-size=1000,1230", f"--user-data-dir={folder}/profile"]
    # Further options for Chromium may follow the script's name.
    subprocess.run(["chromium", *options, *sys.argv[1:], f"--screenshot={IMAGE}", page.as_uri()], check=True)
Image.open(IMAGE).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(
    IMAGE, optimize=True
)
