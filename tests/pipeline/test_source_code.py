import subprocess
import zipfile

import pytest

from offtarget import resources
from offtarget.pipeline import source_code
from offtarget.records import files


def git(*arguments):
    subprocess.run(["git", "-C", resources.ROOT, *arguments], check=True, capture_output=True)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "ROOT", tmp_path / "clone")
    for name in ("Makefile", "data/ours.csv", "notes.txt"):
        files.write_bytes(resources.ROOT / name, name.encode())
    git("init")
    git("add", ".")
    files.write_bytes(resources.ROOT / "data/private.csv", b"secret")


@pytest.mark.parametrize(
    ("remote", "shown"),
    [
        ("https://me:secret@example.org/lab/book.git", "https://example.org/lab/book"),
        ("git@example.org:lab/book.git", "https://example.org/lab/book"),
        ("ssh://git@example.org/lab/book", "https://example.org/lab/book"),
        ("https://example.org/lab/book?token=secret", ""),
        ("/home/me/book", ""),
    ],
)
def test_the_address_holds_no_secret_and_no_local_path(clone, remote, shown):
    assert source_code.address() == ""
    git("remote", "add", "origin", remote)
    assert source_code.address() == shown


def test_an_archive_holds_no_file_of_the_users_nor_does_one_made_from_it(
    clone, tmp_path, monkeypatch
):
    first, second = tmp_path / "first.zip", tmp_path / "second.zip"
    assert set(source_code.project_files()) == {"Makefile", "data/ours.csv"}
    source_code.write_archive(source_code.project_files(), first)
    with zipfile.ZipFile(first) as archive:
        archive.extractall(tmp_path)
    monkeypatch.setattr(resources, "ROOT", tmp_path / "offtarget")
    files.write_bytes(resources.ROOT / "data/private.csv", b"secret")
    source_code.write_archive(source_code.project_files(), second)
    assert second.read_bytes() == first.read_bytes()


def test_an_installed_package_is_packed_as_the_project(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "ROOT", tmp_path / "_book")
    for name in ("seeds.py", "__pycache__/seeds.pyc", "_book/Makefile"):
        files.write_bytes(tmp_path / name, b"")
    assert set(source_code.project_files()) == {"src/offtarget/seeds.py", "Makefile"}
