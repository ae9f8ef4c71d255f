from .estimators.cases import CaseBase as CaseBase
from .estimators.least_squares import LeastSquaresRegressor as LeastSquaresRegressor
from .estimators.rbf_classifier import RBFNetworkClassifier as RBFNetworkClassifier
from .estimators.rbf_interpolant import RBFInterpolant as RBFInterpolant
from .estimators.rbf_regressor import RBFNetworkRegressor as RBFNetworkRegressor
from .files.penguins import load_penguins as load_penguins
from .storage.container import ModelFileError as ModelFileError
from .storage.models import load as load
from .storage.models import save as save

__version__: str
from .estimators.explanation import Explanation as Explanation
from .estimators.graphs import KNeighborsTransformer as KNeighborsTransformer
from .estimators.graphs import RadiusNeighborsTransformer as RadiusNeighborsTransformer
from .estimators.graphs import kneighbors_graph as kneighbors_graph
from .estimators.graphs import radius_neighbors_graph as radius_neighbors_graph
from .estimators.knn import KNeighborsClassifier as KNeighborsClassifier
from .estimators.knn import KNeighborsRegressor as KNeighborsRegressor
from .estimators.neighbors import NearestNeighbors as NearestNeighbors
from .estimators.radius import RadiusNeighborsClassifier as RadiusNeighborsClassifier
from .estimators.radius import RadiusNeighborsRegressor as RadiusNeighborsRegressor
from .estimators.loess import LoessRegressor as LoessRegressor
from .estimators.loess_classifier import LoessClassifier as LoessClassifier
from .estimators.lowess import lowess as lowess
from .estimators.shepard import ShepardClassifier as ShepardClassifier
from .estimators.shepard import ShepardRegressor as ShepardRegressor
