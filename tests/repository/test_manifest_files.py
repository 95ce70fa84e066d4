"""Which files --graph reads, and when."""

import os

import yaml
from manifest_reading import KINDS
from manifest_writing import sequence, write_manifests

from pyruntime.repository.sources.manifests.files import ManifestFiles


def names(files):
    return [one.name for reading in files.read().values() for one in reading.documents]


def test_a_folder_is_read_as_kubectl_reads_it(tmp_path):
    for path in ("a.yaml", "b.YML", ".c.yaml", "d.yaml~", "e.yaml.bak", "within/f.yaml"):
        write_manifests(tmp_path / path, sequence(path.lstrip(".")[0], "m"))
    (tmp_path / "gone.yaml").symlink_to("nowhere")
    assert names(ManifestFiles([str(tmp_path)], KINDS)) == ["a", "b"]


def test_a_file_that_is_being_written_is_not_read(tmp_path):
    path = write_manifests(tmp_path / "a.yaml", sequence("old", "m"))
    files = ManifestFiles([str(path)], KINDS)
    assert names(files) == ["old"]
    with path.open("w") as file:
        assert names(files) == ["old"]
        yaml.safe_dump(sequence("new", "m"), file)
    assert names(files) == ["new"]


def test_a_path_that_goes_missing_keeps_its_documents(tmp_path):
    folder = write_manifests(tmp_path / "here" / "a.yaml", sequence("a", "m")).parent
    files = ManifestFiles([str(folder)], KINDS)
    files.read()
    moved = folder.rename(tmp_path / "away")
    assert names(files) == ["a"] and "No such file" in files.read()[folder].problem
    moved.rename(folder)
    assert names(files) == ["a"] and not any(one.problem for one in files.read().values())


def test_a_file_left_empty_by_a_failed_export_keeps_its_documents(tmp_path):
    path = write_manifests(tmp_path / "a.yaml", sequence("a", "m"))
    (tmp_path / "placeholder.yaml").touch()
    files = ManifestFiles([str(tmp_path)], KINDS)
    assert not any(one.problem for one in files.read().values())
    path.write_text("")
    assert names(files) == ["a"] and "is empty" in files.read()[path].problem
    path.write_text("# nothing for now")
    assert names(files) == []


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "w") as file:
            yaml.safe_dump(sequence("piped", "m"), file)
        files = ManifestFiles([f"/dev/fd/{reading}"], KINDS)
        assert names(files) == names(files) == ["piped"]
