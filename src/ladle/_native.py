"""The C kernel, or None where it could not be built. Each of its users has a fallback in Python."""

from importlib import import_module
from typing import Any

try:
    kernel: Any = import_module("ladle._kernel")
except ImportError:
    kernel = None
