"""The labels of an ImageFolder do not shift in silence."""

import io
import json

import fsspec
import numpy as np
import pytest
from PIL import Image

import ladle
from ladle.cli import main

Image.new("RGB", (4, 4)).save(STREAM := io.BytesIO(), "PNG")


@pytest.fixture(params=["file", "memory"])
def folder(request, tmp_path):
    def made(*names):
        system = fsspec.filesystem(request.param)
        for name in names:
            system.makedirs(f"{tmp_path}/{name}".rpartition("/")[0], exist_ok=True)
            if not name.endswith("/"):
                system.pipe(f"{tmp_path}/{name}", STREAM.getvalue())
        return f"{request.param}://{tmp_path}"

    return made


def test_labels_follow_the_given_classes(folder):
    root = folder("ant/1.png", "bee/", "cow/1.png", "cow/2.png")
    source = ladle.ImageFolder(root, classes=np.array(["cow", "bee", "ant", "dog"]), crop=2)
    assert source.classes == ["cow", "bee", "ant", "dog"]
    assert source.labels.tolist() == [source[index][1] for index in range(3)] == [2, 0, 0]
    with ladle.Loader(source, 3) as loader:
        assert loader.peek()[1].tolist() == [2, 0, 0]


@pytest.mark.parametrize("name", ["bee/", "bee/notes.txt", "bee/deep/", "bee/.hidden.png"])
def test_a_folder_without_images_is_named(folder, name):
    root = folder("ant/1.png", name, "cow/1.png", ".git/x", "README")
    with pytest.warns(UserWarning, match="images in 'bee'. .*classes="):
        assert ladle.ImageFolder(root).labels.tolist() == [0, 1]


def test_images_of_other_kinds_are_named(folder):
    with pytest.raises(FileNotFoundError, match=r"\.avif"):
        ladle.ImageFolder(folder("ant/1.avif"))
    with pytest.warns(UserWarning, match=r"'\.avif', '\.heic', and leaves out 2, .*ant/1\.avif"):
        assert len(ladle.ImageFolder(folder("ant/2.png", "ant/3.HEIC"))) == 1


@pytest.mark.parametrize(
    ("classes", "error", "message"),
    [
        (["ant"], ValueError, "files in 'cow', which classes does not name"),
        (["ant", "cow", "ant"], ValueError, "repeats 'ant'"),
        ([], ValueError, "empty"),
        ([0, 1], TypeError, "holds 0"),
        *((own, TypeError, "list of folder") for own in ("ant", {"ant"}, {"ant": 1}, 2)),
    ],
)
def test_wrong_classes(folder, classes, error, message):
    with pytest.raises(error, match=message):
        ladle.ImageFolder(folder("ant/1.png", "cow/1.png"), classes=classes)


@pytest.mark.parametrize("folder", ["file"], indirect=True)
def test_a_disk_cache_does_not_serve_other_labels(folder, tmp_path):
    root = folder("data/ant/1.png", "data/cow/1.png") + "/data"
    for classes, labels in ((None, [0, 1]), (["cow", "ant"], [1, 0])):
        cache = ladle.Cache("1MB", tmp_path / "cache")
        with ladle.Loader(ladle.ImageFolder(root, classes=classes), 2, cache=cache) as loader:
            assert [batch[1].tolist() for batch in loader] == [labels]


def test_inspect_counts_a_class_without_images(folder, capsys):
    main(["inspect", folder("ant/1.png"), "-o", "classes=['ant', 'bee']", "--json"])
    assert json.loads(capsys.readouterr().out)["classes"] == {"ant": 1, "bee": 0}
