"""The one reader of tables and series, for all the estimators."""

from .forms import check_keys, check_orientation, read, require_frames, write
from .roles import Roles, as_names
from .series import Form, Reading, Series
from .values import Codes, encode, encode_static, numbers, width

__all__ = [
    "Codes", "Form", "Reading", "Roles", "Series", "as_names", "check_keys", "check_orientation",
    "encode", "encode_static", "numbers", "read", "require_frames", "width", "write",
]  # fmt: skip
