"""Imports the C kernel, or None if it was not built. Each caller has a fallback in Python."""

from importlib import import_module
from typing import Any

try:
    kernel: Any = import_module("ladle._kernel")
except ImportError:
    kernel = None
