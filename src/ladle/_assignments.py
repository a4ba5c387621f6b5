"""Warns of an assignment that changes nothing, such as `loader.shuffle = True`."""

import inspect
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

_LIKENESS = 0.75


class Settings:
    """A base class for the objects that users configure, such as a loader or an order.

    Any attribute can be set. Setting one warns if its name matches or resembles a constructor
    argument, or is a misspelling of a settable property, because Ladle would never read it.
    """

    # What other libraries call their settings.
    _foreign_names: ClassVar[tuple[str, ...]] = ()

    # Hidden from type checkers, which would otherwise accept every assignment.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if not (name.startswith("_") or hasattr(type(self), name) or name in vars(self)):
                _warn_if_mistaken(type(self), name, self._foreign_names)
            super().__setattr__(name, value)


def _warn_if_mistaken(kind: type[Settings], name: str, foreign_names: tuple[str, ...]) -> None:
    from difflib import get_close_matches

    members = inspect.getmembers(kind, lambda member: isinstance(member, property))
    settable = [own for own, member in members if member.fset and not own.startswith("_")]
    # A user's subclass may well keep its arguments under their own names.
    ours = kind.__module__.startswith("ladle.")
    arguments = [*inspect.signature(kind).parameters] if ours else []
    known = [*settable, *arguments, *(foreign_names if ours else ())]
    if not (near := get_close_matches(name, known, 1, _LIKENESS)):
        return
    remedy = f"Make a new {kind.__name__} instead."
    if near[0] in settable:
        remedy = f"Did you mean {near[0]}?"
    elif near[0] in arguments:
        remedy = f"Make a new {kind.__name__} with {near[0]}=..."
    if settable and near[0] not in settable:
        remedy += f" Only {', '.join(settable)} can be set."
    warnings.warn(f"Setting {name} on a {kind.__name__} changes nothing. {remedy}", stacklevel=3)
