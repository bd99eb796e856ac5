"""`offtarget build --dry-run`: what a build would download, train, load and reuse."""

from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from offtarget.pipeline.execute import Job
from offtarget.records import references

_FIND: dict[str, Callable[..., object]] = {
    "model": references.model_folder,
    "adapter": references.adapter_folder,
    "file": references.pinned_file,
}


def describe(jobs: Sequence[Job]) -> Iterator[str]:
    """A line for each download and notebook. It reads small JSON files, and no weights or data."""
    sizes = {need: references.missing_bytes(*need) for job in jobs for need in job.needs}
    for (kind, reference, revision), size in sizes.items():
        if size == 0:
            # Nothing to download may also mean that there is no such thing.
            _FIND[kind](reference, *[revision] * (kind == "model"))
        else:
            amount = tqdm.format_sizeof(size, "B") if size else "size unknown"
            yield f"{'download':<10}{reference}{f'@{revision}' if revision else ''}  ({amount})"
    # A result is named by its inputs' content, so it can be looked for only once they are all here.
    settled: set[Job] = set()
    for job in jobs:
        verb, note = job.verb, job.note
        known = all(sizes[need] == 0 for need in job.needs) and settled.issuperset(job.after)
        if known:
            job.check()
        if known or not job.after:  # A miniature is made from no download.
            folder = job.locate()
            if known and (folder is None or folder.done):
                settled.add(job)
            if folder and folder.path.exists():
                verb, note = "reuse" if folder.done else "continue", str(folder.path)
        yield f"{verb:<10}{job.name}  {note}".rstrip()
