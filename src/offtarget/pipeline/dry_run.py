"""`offtarget build --dry-run`: what a build would download, train, load and reuse."""

from collections.abc import Iterator, Sequence

from tqdm import tqdm

from offtarget.pipeline.execute import Job
from offtarget.records import references


def describe(jobs: Sequence[Job]) -> Iterator[str]:
    """A line for each download and notebook. It reads small JSON files, and no weights or data."""
    sizes = {need: references.missing_bytes(*need) for job in jobs for need in job.needs}
    for (_, reference, revision), size in sizes.items():
        if size != 0:
            amount = tqdm.format_sizeof(size, "B") if size else "size unknown"
            yield f"{'download':<10}{reference}{f'@{revision}' if revision else ''}  ({amount})"
    # A result is named by its inputs' content, so it can be looked for only once they are all here.
    settled: set[Job] = set()
    for job in jobs:
        verb, note = job.verb, job.note
        if all(sizes[need] == 0 for need in job.needs) and settled.issuperset(job.after):
            job.check()
            folder = job.locate()
            if folder is None or folder.done:
                settled.add(job)
            if folder and folder.path.exists():
                verb, note = "reuse" if folder.done else "continue", str(folder.path)
        yield f"{verb:<10}{job.name}  {note}".rstrip()
