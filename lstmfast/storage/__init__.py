"""Files of arrays and JSON: no pickle, a checksum, and writes that happen whole or not at all."""

from .container import read_file, write_file
from .models import load, save

__all__ = ["load", "read_file", "save", "write_file"]
