from .estimators.least_squares import LeastSquaresRegressor as LeastSquaresRegressor
from .files.penguins import load_penguins as load_penguins

__version__: str
