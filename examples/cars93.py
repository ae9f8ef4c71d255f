"""The four steps of case-based reasoning on 93 cars of 1993.

Usage: python examples/cars93.py cars93.csv

The table is R. Lock's Cars93, from R's MASS package: write.csv(MASS::Cars93, "cars93.csv", row.names = FALSE).
"""

import argparse

import pandas as pd

from nearkin import CaseBase

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("table", help="the path of cars93.csv")
# "None" in the AirBags column is a value, which pandas would read as a missing cell.
table = pd.read_csv(parser.parse_args().table, keep_default_na=False, na_values=["", "NA"])

cars = CaseBase(
    table,
    id_column="Make",
    weights={"Type": 2, "Horsepower": 2},
    similarities={
        "Type": ("taxonomy", {"car": {"little": ["Small", "Compact", "Sporty"], "big": ["Midsize", "Large"]}}),
        "DriveTrain": {("Front", "4WD"): 0.6, ("Rear", "4WD"): 0.6, ("Front", "Rear"): 0.3},
        "AirBags": "at_least",
        "MPG.highway": "at_least",
        "Price": "at_most",
    },
    column_types={"AirBags": ["None", "Driver only", "Driver & Passenger"], "Cylinders": "category"},
)

wish = {"Type": "Midsize", "Price": 18, "MPG.highway": 30, "AirBags": "Driver only", "DriveTrain": "4WD"}
print("Retrieve: the cars for five or more that are closest to", wish)
print(cars.retrieve(wish, where={"Passengers": (5, None)})[["id", "similarity", *wish]].to_string(index=False))
print("\nThe best match, attribute by attribute:")
print(cars.breakdown(wish, k=1, where={"Passengers": (5, None)}).to_string(index=False))

design = {"Type": "Compact", "Horsepower": 190, "Weight": 3100, "Origin": "non-USA"}
price = cars.reuse(design, "Price")
print(f"\nReuse: a car like {design} should cost ${price * 1000:,.0f}")
print(cars.explain(design, "Price"))

cars.retain({**design, "Make": "Prototype", "Price": price})
cars.revise("Prototype", {"Price": 27.5})
print(f"\nRetain and revise: it sold at $27,500, and is now one of {len(cars)} cases.")
print(f"With 10 more horsepower: ${cars.reuse({**design, 'Horsepower': 200}, 'Price') * 1000:,.0f}")
