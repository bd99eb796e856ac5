"""Where the book's sources are: inside an installed package, or at the root of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "_book" if (_PACKAGE / "_book").is_dir() else _PACKAGE.parents[1]
NOTEBOOKS = ROOT / "notebooks"
PUBLISHED = ROOT / "data" / "published"
REFERENCE = ROOT / "data" / "reference"
STARTS = ROOT / "data" / "starts"
WORDS = ROOT / "data" / "words"
MODELS = ROOT / "data" / "models"
BENCHMARKS = ROOT / "data" / "benchmarks.csv"
