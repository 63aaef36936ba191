"""Integer copies of models, for faster inference from smaller files."""

from .api import quantize

__all__ = ["quantize"]
