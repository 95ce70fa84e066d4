"""Finding models and their versions."""

import pytest
from harness import write_model

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.config.validation import finish_config
from pyruntime.repository.sources.layout import model_folders, select_versions


def versions(tmp_path, text, folders):
    folder = write_model(tmp_path, "m", text)
    for name in folders:
        (folder / name).mkdir()
    (folder / "99").touch()  # a file is not a version
    config = read_config(folder)
    finish_config(config, folder)
    return select_versions(config, folder)


def test_only_visible_folders_are_models(tmp_path):
    for name in ("b", "a", ".git", "lost+found", "__pycache__"):
        (tmp_path / name).mkdir()
    (tmp_path / "README.md").touch()
    (tmp_path / "linked").symlink_to("a")
    assert model_folders(tmp_path) == [tmp_path / "a", tmp_path / "b", tmp_path / "linked"]


def test_a_missing_repository_is_named(tmp_path):
    with pytest.raises(ConfigError, match="gone: cannot read the model repository"):
        model_folders(tmp_path / "gone")


def test_a_models_own_folder_is_not_taken_for_a_repository(tmp_path):
    with pytest.raises(ConfigError, match="one model's folder"):
        model_folders(write_model(tmp_path, "m", "", source=""))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 4 } }", [0, 2, 10]),
        ("version_policy { all {} }", [0, 2, 10]),
        ("version_policy {}", [0, 2, 10]),
        ("version_policy { specific { versions: [10, 0, 7, 0] } }", [0, 10]),
    ],
)
def test_the_policy_picks_among_numbered_folders(tmp_path, policy, expected):
    folders = ["0", "2", "10", "011", "x", "12x", "-1", "٣", "9" * 30]
    assert versions(tmp_path, f'backend: "python" {policy}', folders) == expected


@pytest.mark.parametrize(
    ("policy", "folders", "message"),
    [
        ("", ["v1"], r"no version folder.*m/1/model\.py"),
        ("version_policy { latest {} }", ["1"], r"selects none.*\[1\]"),
        ("version_policy { specific { versions: 2 } }", ["1"], r"selects none.*\[1\]"),
    ],
)
def test_a_model_needs_a_version(tmp_path, policy, folders, message):
    with pytest.raises(ConfigError, match=message):
        versions(tmp_path, f'backend: "python" {policy}', folders)


@pytest.mark.parametrize(("folders", "expected"), [([], [1]), (["3"], [3])])
def test_an_ensemble_needs_no_version_folder(tmp_path, folders, expected):
    text = 'platform: "ensemble" ensemble_scheduling { step { model_name: "a" } }'
    assert versions(tmp_path, text, folders) == expected
