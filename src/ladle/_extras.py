"""Imports an optional library when it is first needed, and checks its release."""

import re
import sys
from importlib import import_module
from typing import Any

from ladle._warnings import warn

# For each package, the minor releases (needed, floor, newest):
# - needed: an older one lacks something that Ladle calls, and is refused.
# - floor: the oldest that is tested, as in pyproject.toml. An older one gets a warning.
# - newest: the newest that is tested. A newer one gets a warning. Only the trainers have this,
#   since their adapters use private names, which any minor release may change.
RELEASES: dict[str, tuple[str | None, str, str | None]] = {
    "accelerate": ("1.13", "1.13", "1.16"),
    "keras": ("3.15", "3.15", "3.16"),
    "lightning": ("2.5", "2.5", "2.6"),
    "transformers": ("5.19", "5.19", "5.27"),
    "torch": ("2.6", "2.13", None),  # for torch.accelerator
    "jax": (None, "0.8", None),
    "tensorflow": (None, "2.18", None),
    "ray": (None, "2.53", None),
    "PIL": ("10.1", "11.0", None),  # for has_transparency_data
    "pyarrow": ("16.0", "18.0", None),  # for NumPy 2
    "aiohttp": (None, "3.10", None),
    "fsspec": (None, "2025.9", None),
    "jiter": (None, "0.8", None),
    "s3fs": (None, "2025.9", None),
    "simplejpeg": (None, "1.8", None),
    "soundfile": (None, "0.13", None),
    "soxr": (None, "0.5", None),
    "tokenizers": (None, "0.23", None),
}
PIP_NAMES = {"PIL": "pillow"}
_checked: set[str] = set()


def require(
    module: str,
    extra: str | None,
    purpose: str,
    *,
    pip: str | None = None,
    needed: str | None = None,
) -> Any:
    """Import `module`, or raise an `ImportError` that says what to install.

    For a missing package, the advice names Ladle's `extra`. Without one it names `pip`, or else the
    package. The release is checked against `RELEASES`, with at most one warning in a process. A
    `purpose` that has needs of its own gives its oldest release as `needed`, and gets no warning.
    """
    package = module.partition(".")[0]
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        advice = f". Run: pip install {pip or package}"
        if extra is not None:
            advice = f", which is not installed. In Ladle's folder, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(f"{purpose} needs {package}{advice}", name=package) from None
    if needed is not None:
        _check(package, purpose, needed, needed, None)
    elif package in RELEASES and package not in _checked:
        _check(package, purpose, *RELEASES[package])
        _checked.add(package)
    return imported


def minor(version: str) -> tuple[int, int]:
    """Return (2, 13) for "2.13.0+cpu", and (0, 0) for a version that is no number."""
    match = re.match(r"(\d+)\.?(\d*)", version)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def _check(package: str, purpose: str, needed: str | None, floor: str, newest: str | None) -> None:
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    if (found := minor(version)) == (0, 0):
        return  # A build from source may not know its release.
    name = PIP_NAMES.get(package, package)
    upgrade = f"pip install '{name}>={floor}'"
    if needed and found < minor(needed):
        raise ImportError(
            f"{purpose} needs {name} {needed} or later, and {version} is installed. Run: {upgrade}",
            name=package,
        )
    if found < minor(floor):
        warn(
            f"{purpose} is tested with {name} {floor} and later, and {version} is installed. If "
            f"something fails, run: {upgrade}"
        )
    elif newest and found > minor(newest):
        warn(
            f"{purpose} is tested with {name} {floor} to {newest}, and {version} is installed. If "
            f"something fails, update Ladle, or run: pip install '{name}=={newest}.*'"
        )
