"""scikit-learn estimators for sequences. They need the "sklearn" extra."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "lstmfast.estimators needs scikit-learn: install the 'sklearn' extra"
    ) from error

from .attribution import Attribution
from .forecasting import LSTMForecaster
from .pooled import LSTMClassifier, LSTMRegressor
from .tagger import LSTMTagger
from .vocabulary import Vocabulary

__all__ = [
    "Attribution",
    "LSTMClassifier",
    "LSTMForecaster",
    "LSTMRegressor",
    "LSTMTagger",
    "Vocabulary",
]
