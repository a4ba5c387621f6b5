"""The releases that Ladle accepts, and what it says of the others."""

import importlib.metadata
import re

import pytest
from tools.floors import PROJECT, floors

from ladle import _extras
from ladle._extras import PIP_NAMES, RELEASES, minor, require

ADAPTERS = {
    "keras": "ladle.keras",
    "lightning": "ladle.lightning",
    "transformers": "ladle.transformers",
    "accelerate": "ladle.transformers",
}


@pytest.fixture
def claim(monkeypatch):
    """Make an installed package claim a version, as if Ladle had not seen it yet."""

    def claim(package, version):
        monkeypatch.setattr(importlib.import_module(package), "__version__", version)
        monkeypatch.setattr(_extras, "_checked", _extras._checked - {package})

    return claim


def moved(release, minors):
    major, own = minor(release)
    return f"{major}.{own + minors}"


def test_the_checked_floors_are_those_of_the_extras():
    # `require` imports none of these but backports.zstd, which has no release below its floor.
    unchecked = {"numpy", "cloudpickle", "click", "rich", "ml_dtypes", "backports.zstd"}
    listed = {name: minor(floor) for name, floor in floors().items() if name not in unchecked}
    assert {PIP_NAMES.get(name, name): minor(own[1]) for name, own in RELEASES.items()} == listed
    assert all(minor(needed or "0") <= minor(floor) for needed, floor, _ in RELEASES.values())


def test_the_newest_releases_are_those_of_the_test_group():
    newest = {name: own[2] for name, own in RELEASES.items() if own[2]}
    assert newest.keys() == ADAPTERS.keys()
    for name, release in newest.items():
        assert f"{name}>={release},<{moved(release, 1)}" in PROJECT["dependency-groups"]["test"]
        assert minor(RELEASES[name][1]) < minor(release)


# Not Ray, which only its own part of the suite imports.
@pytest.mark.parametrize("package", sorted(RELEASES.keys() - {"ray"}))
@pytest.mark.xdist_group("frameworks")
def test_each_package_tells_its_release_as_pip_does(package):
    own = minor(importlib.import_module(package).__version__)
    assert own == minor(importlib.metadata.version(PIP_NAMES.get(package, package)))


@pytest.mark.parametrize("package", ADAPTERS)
@pytest.mark.xdist_group("frameworks")
def test_an_adapter_refuses_an_older_trainer_and_warns_once_of_a_newer(package, claim):
    adapter = importlib.import_module(ADAPTERS[package])
    _, floor, newest = RELEASES[package]
    claim(package, older := f"{moved(floor, -1)}.9")
    message = (
        f"{adapter.__name__} needs {package} {floor} or later, and {older} is installed. "
        f"Run: pip install '{package}>={floor}'"
    )
    for _ in range(2):
        with pytest.raises(ImportError, match=re.escape(message)):
            importlib.reload(adapter)

    for tested in (f"{floor}.0", f"{newest}.99"):
        claim(package, tested)
        importlib.reload(adapter)

    claim(package, newer := f"{moved(newest, 1)}.0.dev0")
    with pytest.warns(UserWarning, match=f"{floor} to {newest}, and {newer} is installed") as given:
        importlib.reload(adapter)
        importlib.reload(adapter)
    assert len(given) == 1 and f"pip install '{package}=={newest}.*'" in str(given[0].message)


@pytest.mark.xdist_group("frameworks")
def test_an_older_torch_is_refused_only_if_it_cannot_work(claim):
    adapter = importlib.import_module("ladle.torch")
    claim("torch", "2.5.1+cu121")
    with pytest.raises(ImportError, match=r"needs torch 2\.6 or later, and 2\.5\.1\+cu121 is"):
        importlib.reload(adapter)
    claim("torch", "2.9.0a0+git1234")
    with pytest.warns(UserWarning, match=r"tested with torch 2\.13 and later, and 2\.9\.0a0"):
        importlib.reload(adapter)
    claim("torch", "3.0.0")
    importlib.reload(adapter)


def test_a_format_library_is_named_as_pip_knows_it(claim):
    claim("PIL", "9.5.0")
    with pytest.raises(ImportError, match=r"Decoding needs pillow 10\.1 .* 'pillow>=11\.0'"):
        require("PIL.Image", "images", "Decoding")


@pytest.mark.parametrize("version", ["", "unknown", "0+untagged.1", "0.0.0", None])
def test_a_build_that_does_not_know_its_release_is_accepted(version, claim):
    claim("PIL", version)
    assert require("PIL.Image", "images", "Decoding").__name__ == "PIL.Image"


def test_a_purpose_may_have_needs_of_its_own(claim):
    claim("PIL", "9.5.0")
    require("PIL", "images", "Little", needed="9.0")
    with pytest.raises(ImportError, match=r"Much needs pillow 99\.0 or later, and 9\.5\.0"):
        require("PIL", "images", "Much", needed="99.0")
