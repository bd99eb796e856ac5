"""`offtarget export`: the book's figures and tables, as files for a paper."""

import itertools
from pathlib import Path, PurePath

from offtarget.analysis import page
from offtarget.records import files


def offered_by(notebook: Path) -> dict[str, bytes]:
    """By name, the files that an executed notebook's figures and tables offer for download.

    A name that recurs is numbered from its second use.
    """
    cells = files.read_json(notebook)["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    found: dict[str, bytes] = {}
    for output in outputs:
        for name, content in page.downloads("".join(output.get("text/html", ""))):
            path = PurePath(name)
            numbered = (f"{path.stem}-{number}{path.suffix}" for number in itertools.count(2))
            free = next(each for each in itertools.chain([name], numbered) if each not in found)
            found[free] = content
    return found
