"""Keeps the secrets in URLs and storage options out of messages and cache names.

There are three kinds of query parameter. A credential is removed everywhere, so a URL that is
signed again still names the same file. A doubtful parameter, such as `key`, may be a credential or
may select the file. It is hidden in messages, but stays part of the file's identity. Any other
parameter is kept.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"

_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss|bce|tos)-(?!process).*|q-(ak|sign-.*|key-time)|(.*[-_.])?(sig|sign|auth|jwt|pwd)"
    r"|hdnt[sl]|sas|bearer|.*(api|access|auth|account|private|subscription)[-_]?key([-_]?id)?"
    r"|.*(signature|token|secret|password|passwd|credentials?|authorization|hmac)_*",
    re.IGNORECASE,
)
# In a URL with a credential, these give its expiry and scope, on S3, CloudFront and Google.
_TERM = re.compile(
    r"exp(ires?|iry)?(_at)?|policy|key-?(pair-id|name)|googleaccessid|nonce|temp_url_expires",
    re.IGNORECASE,
)
# Azure's names for these are so short that they count only in a URL that has `sig`.
_AZURE_TERM = re.compile(r"s([etpvrsi]|rt|pr|ip|dd|es|cid|[au]oid|k([ot]id|[tesv]))")
_DOUBTFUL_NAME = re.compile(r"key|code|pass|auth|sess|ticket|token|secret|hash|md5", re.IGNORECASE)
_DOUBTFUL_VALUE = re.compile(r"[A-Za-z0-9+]{16}|^[\w-]{32,}$")
_WEB = re.compile(r"https?://", re.IGNORECASE)
_USER = re.compile(r"(?<=://)([^/?#\s]*)@")
# A password that was not escaped may hold "/", "?" or "#". A port is all digits.
_RAW_PASSWORD = re.compile(r"(?<=://)([^/?#:@\s\[]*:(?!\d*(?:[/?#]|$))[^@\s]*)@")
_QUERY_IN_TEXT = re.compile(r"\?[^\s'\"=?]*=[^\s'\"]*")
_PLAIN_OPTIONS = frozenset(
    {"region_name", "profile", "host", "cache_storage", "fo", "target_protocol", "endpoint_url"}
)
# Hiding a shorter text would garble messages, and protect nothing.
_SHORTEST = 4


def is_web(url: str) -> bool:
    return _WEB.match(url) is not None


def unsigned(url: str) -> str:
    """Return a URL without its credentials, to identify a file. For messages, use `shown`."""
    return "::".join(_without_credentials(link, hide=False) for link in url.split("::"))


def shown(url: str) -> str:
    """Return a URL without anything that may be a secret."""
    return "::".join(_without_credentials(link, hide=True) for link in url.split("::"))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Return another library's message without the secrets that it may repeat."""
    # The message may hold another URL than ours, such as the signed target of a redirect.
    text = _USER.sub("", _QUERY_IN_TEXT.sub("", text.replace(url, shown(url))))
    secrets = {*_secrets_of_url(url), *_secrets_of_options(options)}
    forms = {form for one in secrets for form in (one, unquote(one), quote(one, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST:
            text = text.replace(form, HIDDEN)
    return text


def _without_credentials(link: str, *, hide: bool) -> str:
    if "://" not in link or not ("@" in link or "?" in link):
        return link
    if user := _user(link):
        # On the web a name alone is a token. Elsewhere it can be a container or a repository.
        name = "" if _WEB.search(link) else user[1].partition(":")[0]
        link = link[: user.start()] + name + "@" * bool(name) + link[user.end() :]
    address, _, query = link.partition("?")
    if not query or not ("=" in query or _WEB.search(link)):
        return link
    fields = query.split("&")
    if any(_CREDENTIAL.fullmatch(_name(field)) for field in fields):
        kinds = [_CREDENTIAL, _TERM] + [_AZURE_TERM] * ("sig" in map(_name, fields))
        fields = [one for one in fields if not any(kind.fullmatch(_name(one)) for kind in kinds)]
    if hide:
        fields = [_hidden(field) for field in fields]
    return f"{address}?{'&'.join(fields)}" if fields else address


def _user(link: str) -> re.Match[str] | None:
    return _USER.search(link) or _RAW_PASSWORD.search(link)


def _name(field: str) -> str:
    return unquote(field.partition("=")[0])


def _hidden(field: str) -> str:
    name, equals, value = field.partition("=")
    if not equals:
        return HIDDEN if _DOUBTFUL_VALUE.search(name) else field
    doubtful = _DOUBTFUL_NAME.search(name) or _DOUBTFUL_VALUE.search(unquote(value))
    # The value may itself be a signed URL.
    return f"{name}={HIDDEN}" if doubtful or "=" in unquote(value) else field


def _secrets_of_url(url: str) -> Iterator[str]:
    for link in url.split("::"):
        if user := _user(link):
            yield user[1]
            yield user[1].partition(":")[2]
        for field in link.partition("?")[2].split("&"):
            if _CREDENTIAL.fullmatch(_name(field)) or _hidden(field) != field:
                yield field.split("=", 1)[-1]


def _secrets_of_options(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name in _PLAIN_OPTIONS:
                yield from _secrets_of_url(str(inner))
            else:
                yield from _secrets_of_options(inner)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _secrets_of_options(inner)
    elif isinstance(value, (str, bytes)):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        # A message may repeat one part of "Bearer abc" or of a connection string.
        yield from (text, *re.split(r"[\s;&=]+", text))
