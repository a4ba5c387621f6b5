"""Checks of the laws for a source or an order of your own. They need no test framework."""

from ladle.testing._orders import check_order
from ladle.testing._sources import check_source

__all__ = ["check_order", "check_source"]
