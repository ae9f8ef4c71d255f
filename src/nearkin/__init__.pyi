from .estimators.least_squares import LeastSquaresRegressor as LeastSquaresRegressor
from .estimators.rbf_classifier import RBFNetworkClassifier as RBFNetworkClassifier
from .estimators.rbf_regressor import RBFNetworkRegressor as RBFNetworkRegressor
from .files.penguins import load_penguins as load_penguins
from .storage.container import ModelFileError as ModelFileError
from .storage.models import load as load
from .storage.models import save as save

__version__: str
