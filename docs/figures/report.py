"""Photograph the top of the penguins report, and the page for one answer, with headless Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import nearkin

IMAGES = Path(__file__).resolve().parents[1] / "images"


def photograph(page, name, height):
    image = IMAGES / name
    profile = f"--user-data-dir={page.parent}/profile"
    options = ["--headless", "--hide-scrollbars", f"--window-size=1000,{height}", profile, f"--screenshot={image}"]
    # Further options for Chromium may follow the script's name.
    subprocess.run(["chromium", *options, *sys.argv[1:], page.as_uri()], check=True)
    few_colors = Image.open(image).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    few_colors.save(image, optimize=True)


def simulated_sales(count=1500):
    random = np.random.default_rng(0)
    houses = pd.DataFrame(
        {
            "area": random.lognormal(4.7, 0.3, count).round(),
            "built": random.integers(1920, 2020, count),
            "garage": random.choice(["none", "single", "double"], count),
            "sold": pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(0, 1000, count), "D"),
            "lat": random.normal(52.2, 0.02, count),
            "lon": random.normal(0.12, 0.03, count),
        }
    )
    premium = houses["garage"].map({"none": 0, "single": 0.05, "double": 0.12}) + 0.002 * (houses["built"] - 1970)
    premium += 0.00015 * (houses["sold"] - houses["sold"].min()).dt.days
    premium -= 5 * np.hypot(houses["lat"] - 52.2, 0.6 * (houses["lon"] - 0.12))
    prices = 6000 * houses["area"] ** 0.85 * np.exp(premium + random.normal(0, 0.05, count))
    return houses, prices.round(-3).rename("price")


with tempfile.TemporaryDirectory() as folder:
    page = Path(folder) / "page.html"
    X = nearkin.load_penguins()
    y = X.pop("species")
    nearkin.write_report(X, y, page, source="penguins.csv")
    photograph(page, "report.png", 1230)

    X, y = simulated_sales()
    nearkin.TableRegressor(n_neighbors=6).fit(X[1:], y[1:]).explain(X[:1]).to_html(page, names=["A simulated house"])
    photograph(page, "answer-page.png", 1360)
