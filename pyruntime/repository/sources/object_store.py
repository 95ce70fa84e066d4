"""A repository in an object store, or at any fsspec URL. A model is downloaded when it loads."""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from pyruntime.common.extras import from_extra
from pyruntime.config.errors import ConfigError
from pyruntime.repository.sources.layout import is_model_name
from pyruntime.repository.sources.model_source import (
    ModelFiles,
    ModelSource,
    Scratch,
    Stamps,
    contained,
    is_incidental,
)

# The fields of a file's metadata that change with its contents, in various file systems.
_CHANGING = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


class RemoteStore:
    def __init__(self, url: str, scratch: Scratch) -> None:
        self.label = re.sub(r"://[^/]*:[^/]*@", "://", url).rstrip("/")  # with no password
        self.scratch = scratch
        self.copies: weakref.WeakValueDictionary[str, ModelFiles] = weakref.WeakValueDictionary()
        self._url = url

    def models(self) -> dict[str, ModelSource]:
        try:
            with _as_os_error():
                system, root = self._opened
                system.invalidate_cache()
                listed = system.ls(root, detail=True)
        except OSError as error:
            raise ConfigError(f"{self.label}: cannot read the model repository: {error}") from None
        paths = (one["name"].rstrip("/") for one in listed if one["type"] == "directory")
        named = {path.rpartition("/")[2]: path for path in paths if path != root.rstrip("/")}
        return {
            name: _RemoteFolder(self, system, path, name)
            for name, path in sorted(named.items())
            if is_model_name(name)
        }

    def whole(self) -> ModelSource:
        """The URL as one model's folder, or its only file. Blocks, and raises OSError."""
        with _as_os_error():
            system, root = self._opened
            system.invalidate_cache()
            is_http = root.startswith(("http://", "https://"))
            if not is_http and (not system.isfile(root) or self._url.endswith("/")):
                return _RemoteFolder(self, system, root.rstrip("/"), "model")
            name = (unquote(urlsplit(root).path) if is_http else root).rpartition("/")[2]
        if not contained(name):
            raise OSError("an HTTP URL must name a model's file, or a zip or tar archive")
        return _RemoteFolder(self, system, root, name, is_file=True)

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        try:
            import fsspec
        except ImportError:
            raise OSError(
                f"a URL needs fsspec, {from_extra('remote')}; the extra 's3' adds s3fs"
            ) from None
        url, options = fsspec_form(self._url)
        system, root = fsspec.core.url_to_fs(url, **options)
        return system, root


def fsspec_form(url: str) -> tuple[str, dict[str, str]]:
    """A URL and options for fsspec, from the forms that only Triton has."""
    if found := re.fullmatch(r"s3://(https?://)?([\w.-]+:\d+)/(.+)", url):
        return f"s3://{found[3]}", {"endpoint_url": (found[1] or "http://") + found[2]}
    if found := re.fullmatch(r"as://([^/]+)/(.+)", url):
        return f"abfs://{found[2]}", {"account_name": found[1]}
    return url, {}


@dataclass(frozen=True)
class _RemoteFolder(ModelSource):
    """No file of it is ever unfinished, since an object appears whole."""

    store: RemoteStore
    system: Any
    path: str
    name: str
    is_file: bool = False  # one file, presented as a folder that holds nothing else

    @property
    def label(self) -> str:
        return f"{self.store.label}/{self.name}"

    def stamps(self) -> Stamps:
        return {
            path: None if _is_folder(info) else tuple(info.get(key) for key in _CHANGING)
            for path, info in self._contents().items()
            if not any(map(is_incidental, path.split("/")))
        }

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        files = self.store.copies.get(self.name)
        if files is not None and files.stamps == stamps:
            return files
        files = self.store.scratch.new_files(self.name, self.label, stamps or {})
        for path, info in self._contents().items():
            target = files.folder / path
            (target if _is_folder(info) else target.parent).mkdir(parents=True, exist_ok=True)
            if not _is_folder(info):
                with _as_os_error():
                    self.system.get_file(info["name"], str(target))
        self.store.copies[self.name] = files
        return files

    def _contents(self) -> dict[str, dict[str, Any]]:
        with _as_os_error():
            if self.is_file:
                return {self.name: self.system.info(self.path) | {"name": self.path}}
            found = self.system.find(self.path, withdirs=True, detail=True)
        contents = {}
        for name, info in found.items():
            if path := name.removeprefix(self.path).strip("/"):
                if not contained(path):
                    raise OSError(f"{name!r} is not a path within the model's folder")
                contents[path] = info
        return contents


def _is_folder(info: dict[str, Any]) -> bool:
    """An object store marks an empty folder with an object whose name ends in a slash."""
    return bool(info["type"] == "directory" or info["name"].endswith("/"))


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Each file system has exceptions of its own."""
    try:
        yield
    except FileNotFoundError as error:
        raise OSError(f"not found: {_without_secrets(error)}") from error
    except Exception as error:
        raise OSError(_without_secrets(error) or type(error).__name__) from error


def _without_secrets(error: Exception) -> str:
    """A URL may have a password, and its query may be a signature."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", str(error))
