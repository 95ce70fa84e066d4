"""Copies the tables of a run into README.md and docs/design/performance.md.

Each goes between the lines `<!-- table: ITS TITLE -->` and `<!-- end -->`. Tables that the run
did not write are left as they are.
"""

import argparse
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/design/performance.md")
_TABLE = re.compile(r"^### (.*)\n\n((?:\|.*\n)+)", re.MULTILINE)
_PLACE = re.compile(r"<!-- table: (.*?) -->\n.*?<!-- end -->", re.DOTALL)


def filled(page: str, results: str) -> str:
    tables = dict(_TABLE.findall(results))

    def fill(place: re.Match[str]) -> str:
        if place[1] not in tables:
            return place[0]
        return f"<!-- table: {place[1]} -->\n\n{tables[place[1]]}\n<!-- end -->"

    return _PLACE.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=ROOT / "build/bench/results.md")
    results = parser.parse_args().results.read_text()
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))


if __name__ == "__main__":
    main()
