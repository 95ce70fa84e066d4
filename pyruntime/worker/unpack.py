"""Unpacks an environment's archive: `python -m pyruntime.worker.unpack SERVER_PID ARCHIVE FOLDER`.

A process of its own, because this takes seconds of the GIL. `tarfile`'s filters do not suit: the
strict one refuses a virtual environment's links to its interpreter, and older Pythons have none.
"""

from __future__ import annotations

import os
import shutil
import sys
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from pyruntime.common import syscalls


def unpack(archive: Path, folder: Path) -> None:
    """Nothing is written outside `folder`: symbolic links are made last, so none is followed."""
    links: dict[Path, str] = {}
    with tarfile.open(archive) as members:
        for member in members:
            path = _inside(folder, member.name)
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                links[path] = member.linkname
            elif member.islnk():
                os.link(_inside(folder, member.linkname), path)
            elif member.isfile() and (content := members.extractfile(member)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o755 | 0o600)
                os.utime(path, (member.mtime, member.mtime))  # or cached bytecode would be stale
            elif not member.isdir():
                raise ValueError(f"{member.name!r} is not a file, a folder or a link")
    for path, target in links.items():
        path.symlink_to(target)


def _inside(folder: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"{name!r} lies outside the archive's folder")
    return folder / relative


if __name__ == "__main__":
    syscalls.die_with(int(sys.argv[1]))
    try:
        unpack(Path(sys.argv[2]), Path(sys.argv[3]))
    except tarfile.ReadError:
        sys.exit("it is not a whole tar archive, such as conda-pack makes")
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        sys.exit(str(error))
