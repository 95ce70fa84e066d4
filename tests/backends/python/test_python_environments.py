"""Python models with environments of their own."""

import io
import sys
import tarfile
import venv

import pytest
from config_parameters import parameter
from harness import refusal, serve, wait_until
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException

PYTHON = "python{}.{}".format(*sys.version_info)
PACKAGES = f"lib/{PYTHON}/site-packages"


def write_user(repository, name, path):
    return write_scripted(repository, name, parameter("EXECUTION_ENV_PATH", path))


def write_packages(root):
    """One package that the server lacks, and one that it has."""
    (root / PACKAGES).mkdir(parents=True, exist_ok=True)
    (root / PACKAGES / "only_here.py").write_text("")
    (root / PACKAGES / "psutil.py").write_text("__version__ = 'its own'")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository, scratch, outside = map(tmp_path_factory.mktemp, ("models", "scratch", "outside"))
    venv.create(outside / "venv", symlinks=True)
    write_packages(outside / "venv")
    with tarfile.open(outside / "venv.tar.gz", "w:gz") as archive:
        archive.add(outside / "venv", ".")
    write_user(repository, "packed", outside / "venv.tar.gz")
    write_user(repository, "same_archive", outside / "venv.tar.gz")
    write_user(repository, "unpacked", outside / "venv")
    write_packages(write_user(repository, "no_python", "$$TRITON_MODEL_DIRECTORY/env") / "env")
    write_scripted(repository, "plain")
    env = {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
    with serve(repository, env=env) as server:
        yield server
    assert not list(scratch.iterdir())
    assert not list(repository.rglob("__pycache__"))


@pytest.mark.parametrize("model", ["packed", "unpacked", "no_python"])
def test_environments_packages_win_over_the_servers(server, model):
    assert (
        run_in(server, "import only_here, psutil; result = psutil.__version__", model) == "its own"
    )


def test_other_models_do_not_see_them(server):
    with pytest.raises(InferenceServerException, match="No module named 'only_here'"):
        run_in(server, "import only_here", "plain")


def test_an_archive_is_unpacked_once_into_a_private_folder_that_outlives_a_crash(server):
    code = "result = [sys.prefix, os.stat(sys.prefix).st_mode & 0o777]"
    prefix, mode = run_in(server, code, "packed")
    assert mode == 0o700
    with pytest.raises(InferenceServerException):
        run_in(server, "os._exit(1)", "same_archive")
    wait_until(lambda: server.answers("/v2/health/ready"))
    assert run_in(server, code, "same_archive") == [prefix, mode]


def member(name, kind=tarfile.REGTYPE, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, str(target)
    return info


def test_unusable_environments_are_refused_with_the_reason(tmp_path):
    repository, scratch, outside = (tmp_path / name for name in ("models", "scratch", "outside"))
    scratch.mkdir()
    outside.mkdir()
    archives = {
        "climbs": [member("../../outside/file")],
        "absolute": [member(str(outside / "file"))],
        "through_link": [member("link", tarfile.SYMTYPE, outside), member("link/file")],
        "old": [member("lib/python3.6/site-packages", tarfile.DIRTYPE)],
        "nested": [member(f"env/{PACKAGES}", tarfile.DIRTYPE)],
    }
    for name, members in archives.items():
        folder = write_user(repository, name, "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
        with tarfile.open(folder / "env.tar.gz", "w:gz") as archive:
            for one in members:
                archive.addfile(one, io.BytesIO())
    write_user(repository, "text", "$$TRITON_MODEL_DIRECTORY/config.pbtxt")
    write_user(repository, "absent", tmp_path / "absent")

    with (
        serve(repository, "--exit-on-error=false", env={"TMPDIR": str(scratch)}) as server,
        server.http_client() as client,
    ):
        reasons = {row["name"]: row["reason"] for row in client.get_model_repository_index()}
    for name, reason in {
        "climbs": "lies outside the archive's folder",
        "absolute": "lies outside the archive's folder",
        "through_link": "File exists",
        "old": f"it is for python3.6, but the server runs on {PYTHON}",
        "nested": f"it has no {PACKAGES} at its top",
        "text": "not a whole tar archive",
        "absent": "No such file or directory",
    }.items():
        assert "EXECUTION_ENV_PATH" in reasons[name] and reason in reasons[name]
    assert not list(outside.iterdir()) and not list(scratch.iterdir())


def test_environments_numpy_is_the_one_that_workers_import(tmp_path):
    root = write_user(tmp_path, "faulty", "$$TRITON_MODEL_DIRECTORY/env") / "env"
    write_packages(root)
    (root / PACKAGES / "numpy.py").write_text("raise ImportError('the environment has this one')")
    assert "the environment has this one" in refusal(tmp_path)
