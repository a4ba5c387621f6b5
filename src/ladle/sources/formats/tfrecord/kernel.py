"""Chooses the C kernel if it was built, and its Python fallback otherwise."""

from typing import TYPE_CHECKING

from ladle._native import kernel
from ladle.sources.formats.tfrecord import fallback

if TYPE_CHECKING:
    chosen = fallback
else:
    chosen = kernel or fallback
