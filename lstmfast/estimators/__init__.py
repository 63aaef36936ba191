"""scikit-learn estimators for sequences. They need the "sklearn" extra."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "lstmfast.estimators needs scikit-learn: install the 'sklearn' extra"
    ) from error

__all__: list[str] = []
