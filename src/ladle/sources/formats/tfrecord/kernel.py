"""The C kernel if it was built, and its twin otherwise."""

from importlib import import_module
from typing import TYPE_CHECKING

from ladle.sources.formats.tfrecord import twin

if TYPE_CHECKING:
    chosen = twin
else:
    try:
        chosen = import_module("ladle._kernel")
    except ImportError:
        chosen = twin
