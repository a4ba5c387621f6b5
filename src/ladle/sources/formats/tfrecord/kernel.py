"""The C kernel if it was built, and its twin otherwise."""

from typing import TYPE_CHECKING

from ladle._native import kernel
from ladle.sources.formats.tfrecord import fallback as twin

if TYPE_CHECKING:
    chosen = twin
else:
    chosen = kernel or twin
