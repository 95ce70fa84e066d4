"""What to tell a user who lacks one of the optional dependencies."""


def from_extra(extra: str) -> str:
    """Follows a package's name. It installs from a folder: `pyruntime` on PyPI is not ours."""
    return f"from the extra {extra!r}: run pip install '.[{extra}]' in pyruntime's source folder"
