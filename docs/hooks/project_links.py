"""A MkDocs hook for links from the manual to the project's other files, such as the examples.

They work for a reader of the repository. The site does not hold those files, so there each link
becomes its text and the file's path. A link to a missing file fails a strict build.
"""

import logging
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent
log = logging.getLogger("mkdocs.hooks.project_links")


def on_page_markdown(markdown: str, page: Any, **_: object) -> str:
    def replace(link: re.Match[str]) -> str:
        target = (DOCS / page.file.src_uri).parent.joinpath(link["path"]).resolve()
        if target.is_relative_to(DOCS):
            return link[0]
        if not target.exists():
            log.warning("%s links to %s, which does not exist", page.file.src_uri, link["path"])
        path = str(target.relative_to(DOCS.parent))
        return f"`{path}`" if link["text"].strip("`") in path else f"{link['text']} (`{path}`)"

    return re.sub(r"\[(?P<text>[^\[\]]+)\]\((?P<path>\.\./[^)#]*)[^)]*\)", replace, markdown)
