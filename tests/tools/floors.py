"""Prints the oldest release that pyproject.toml allows of each library, as requirements for pip.

`make test-oldest` installs those. With `--check`, this fails unless they are what is installed.
"""

import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
_BOUNDED_BELOW = re.compile(r"([\w.-]+)(\[\w+\])?>=([\d.]+)(;.*)?")


def requirements() -> list[str]:
    """Return the core's requirements and those of all extras, each once."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    listed = [*PROJECT["project"]["dependencies"], *(one for extra in extras for one in extra)]
    return list(dict.fromkeys(listed))


def floors() -> dict[str, str]:
    """Return each library's lower bound, by its name for pip."""
    found: dict[str, str] = {}
    for requirement in requirements():
        if not (match := _BOUNDED_BELOW.fullmatch(requirement)):
            raise ValueError(f"{requirement!r} must have a lower bound, and no other bound.")
        if found.setdefault(match[1], match[3]) != match[3]:
            raise ValueError(f"{match[1]} has two floors: {found[match[1]]} and {match[3]}.")
    return found


def pins() -> list[str]:
    floors()
    return [requirement.replace(">=", "==", 1) for requirement in requirements()]


def misfits() -> list[str]:
    """Describe each installed library that is not at its floor."""
    # Not at the top, since `pins` runs before anything is installed.
    from packaging.requirements import Requirement

    return [
        f"{pin.name} is at {version(pin.name)}, and its floor is {floors()[pin.name]}."
        for pin in map(Requirement, pins())
        if (pin.marker is None or pin.marker.evaluate()) and version(pin.name) not in pin.specifier
    ]


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        sys.exit("\n".join(misfits()) or None)
    print(*pins(), sep="\n")
