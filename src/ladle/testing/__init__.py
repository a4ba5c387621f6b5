"""Checks that your own source or order keeps Ladle's guarantees. No test framework is needed."""

from ladle.testing._orders import check_order
from ladle.testing._sources import check_source

__all__ = ["check_order", "check_source"]
