"""Builds HTML. Only `tag` produces markup, and every other string is escaped."""

from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from ladle.report.formatting import printable

_VOID = ("img", "link", "meta")


class Markup(NamedTuple):
    """HTML that is inserted without escaping."""

    html: str


Content = Markup | str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Return an element. `class_` is `class`, and `aria_label` is `aria-label`."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_html(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{spelt}>" + ("" if name in _VOID else f"{_html(content)}</{name}>"))


def card(name: str, title: str, note: str, *content: Content) -> Markup:
    caption = tag("figcaption", tag("h3", title), tag("p", note))
    return tag("figure", caption, content, id=name, class_="card")


def field(name: str, text: str, *more: Content) -> Markup:
    return tag("p", tag("span", name) if name else None, tag("bdi", text), more)


def _html(content: Content) -> str:
    if isinstance(content, Markup):
        return content.html
    if isinstance(content, str):
        return escape(printable(content, lines=True))
    return "".join(map(_html, content or ()))
