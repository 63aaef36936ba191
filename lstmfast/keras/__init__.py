"""Models from Keras. Neither Keras nor h5py is imported until it is needed."""

from .importer import from_keras

__all__ = ["from_keras"]
