"""Classifies file system errors by their cause, and rewrites their messages without secrets."""

import socket
import ssl
import tarfile
import zipfile
from collections.abc import Callable
from ftplib import Error as FtpError

from ladle._retries import LASTING, TriedError

_MISTAKES = (ImportError, NotImplementedError, TypeError, ValueError)
_REFUSALS = (401, 403, 407)
_FTP_STATUSES = {"530": PermissionError, "550": FileNotFoundError}


def explained(
    error: Exception, what: str, scrub: Callable[[str], str], *, listed: bool
) -> Exception:
    """Return the error to raise in place of `error`, which happened during `what`.

    The result is a `ConnectionError` if a retry may help. Do not chain it to `error`, whose message
    and attributes can hold the URL and the headers. `listed` means that the file was found earlier,
    so the host name is known to be right.
    """
    chain = _chain(error)
    status = next((status for link in chain if (status := status_of(link))), None)
    # Over HTTP, fsspec reports whatever stopped it from finding a file as FileNotFoundError.
    if isinstance(error, FileNotFoundError) and str(error).startswith("http") and error.__cause__:
        chain = chain[1:]
    first = chain[0]
    of_ftp = _FTP_STATUSES.get(str(first)[:3]) if isinstance(first, FtpError) else None
    kind = of_ftp or type(first)
    detail = scrub(f"{type(first).__name__}: {first}").rstrip(".: ")
    code = f" with status {status}" if status else ""

    for link in chain:
        if isinstance(link, ssl.SSLCertVerificationError):
            return TriedError(
                f"{what} failed, as the server's certificate was not accepted ({detail}). "
                "Check the address, or name the authority's certificate in SSL_CERT_FILE."
            )
        if isinstance(link, socket.gaierror):
            problem = f"a host name that does not resolve ({detail})"
            if link.errno == socket.EAI_AGAIN or listed:
                return ConnectionError(problem)
            return TriedError(f"{what} failed on {problem}. Check the address.")
    if status in _REFUSALS or issubclass(kind, PermissionError) or _is_about_login(first):
        return PermissionError(
            f"{what} was refused{code} ({detail}). Check the credentials, "
            "and that a signed URL has not expired."
        )
    if status in (408, 429) or (status or 0) >= 500:
        return ConnectionError(f"status {status} ({detail})")
    if status in (404, 410) or issubclass(kind, FileNotFoundError):
        return FileNotFoundError(f"{what} failed{code}: it was not found. Check the path.")
    if status or isinstance(first, (tarfile.ReadError, zipfile.BadZipFile)):
        return TriedError(f"{what} failed{code} ({detail}). Check the URL and storage_options.")
    for lasting in (*LASTING, *_MISTAKES):
        if isinstance(first, lasting):
            texts = [text for link in chain for text in (str(link), repr(link))]
            harmless = first is error and all(scrub(text) == text for text in texts)
            return error if harmless else lasting(f"{what} failed: {detail}.")
    if any(isinstance(link, TimeoutError) for link in chain):
        return ConnectionError(f"a timeout, as no answer came ({detail})")
    return ConnectionError(detail)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of a failed request, wherever its library keeps that."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:  # aiohttp, Azure, gcsfs, requests
        found = [getattr(error, "status", None), getattr(error, "status_code", None)]
        found += [vars(error).get("code"), getattr(response, "status_code", None)]
    # gcsfs keeps nothing of a 403 but this word.
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    return next((int(one) for one in found if isinstance(one, int) and 300 <= one < 600), None)


def _is_about_login(error: BaseException) -> bool:
    """Recognise login errors by class name, as botocore, Azure and others may not be installed."""
    name = type(error).__name__
    return "Credential" in name or "Authentication" in name or name == "RefreshError"


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
