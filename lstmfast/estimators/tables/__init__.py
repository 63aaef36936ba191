"""The one reader of tables and series, for all the estimators."""

from .forms import check_orientation, read, write
from .roles import Roles, as_names
from .series import Form, Reading, Series
from .values import Codes, encode, encode_static, numbers, width

__all__ = [
    "Codes", "Form", "Reading", "Roles", "Series", "as_names", "check_orientation", "encode",
    "encode_static", "numbers", "read", "width", "write",
]  # fmt: skip
