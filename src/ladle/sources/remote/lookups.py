"""Finds the sizes and versions of many named files at once, on the web and on S3.

This is only a shortcut. If it misses a name for any reason, the caller looks that name up on its
own, with the usual retries and errors.
"""

import bisect
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ladle.sources.remote.file_system import Remote

Info = dict[str, Any]

# A page of a listing costs about as much as this many single requests.
NAMES_A_PAGE = 8
# Below aiohttp's limit of 100 connections.
_REQUESTS_AT_ONCE = 96


def on_the_web(remote: Remote, urls: Sequence[str]) -> dict[str, Info]:
    """Return fsspec's `info` for URLs of one server. The requests share fsspec's event loop."""
    import asyncio

    from fsspec.asyn import sync  # type: ignore[import-untyped]

    found: dict[str, Info] = {}
    waiting, stopped = iter(urls), threading.Event()

    async def ask(system: Any) -> None:
        # Each task ends at its first failure, so a server in trouble gets fewer requests.
        with suppress(Exception):
            while not stopped.is_set() and (url := next(waiting, None)):
                found[url] = await system._info(url)  # noqa: SLF001 (fsspec's asynchronous API)

    async def ask_all(system: Any) -> None:
        await system.set_session()
        await asyncio.gather(*(ask(system) for _ in urls[:_REQUESTS_AT_ONCE]))

    try:
        remote.call(lambda system: sync(system.loop, ask_all, system))
    finally:
        stopped.set()
    return {url: info for url, info in found.items() if info.get("size") is not None}


def on_s3(remote: Remote, bucket: str, keys: Sequence[str]) -> dict[str, Info]:
    """Look up keys by listing the bucket. Stop once a page holds too few of the wanted keys."""
    found: dict[str, Info] = {}
    wanted, ordered, place = set(keys), sorted(set(keys)), 0
    prefix, after = os.path.commonprefix(ordered), ""  # noqa: RUF071 (S3 goes by characters)
    with suppress(OSError):
        while len(ordered) - place >= NAMES_A_PAGE or (after and place < len(ordered)):
            after = max(after, ordered[place][:-1])
            page = remote.call(partial(_page, bucket, prefix, after))
            before = len(found)
            for entry in page.get("Contents", ()):
                after = entry["Key"]
                if after in wanted:
                    found[after] = _info(entry)
            if not page.get("IsTruncated") or len(found) - before < NAMES_A_PAGE:
                break
            place = bisect.bisect_right(ordered, after)
    return found


def _page(bucket: str, prefix: str, after: str, system: Any) -> Any:
    asked = {"Bucket": bucket, "Prefix": prefix, **system.req_kw}
    return system.call_s3("list_objects_v2", **asked, **{"StartAfter": after} if after else {})


def _info(entry: Info) -> Info:
    # The stamp must be the one that a request for the key gives, whose time has whole seconds.
    time = entry["LastModified"].replace(microsecond=0)
    return {"size": entry["Size"], "ETag": entry.get("ETag"), "LastModified": time}
