"""Tests of the source distribution."""

import email
import shutil
import tarfile

from conftest import ROOT
from processes import run_python


def test_sdist_has_classifiers_and_no_partial_test_suite(tmp_path, monkeypatch):
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, tmp_path)
        elif path.name in ("ffmcli", "tests"):
            shutil.copytree(
                path, tmp_path / path.name, ignore=shutil.ignore_patterns("__pycache__")
            )
    monkeypatch.chdir(tmp_path)
    run_python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')")
    (path,) = (tmp_path / "dist").iterdir()
    with tarfile.open(path) as archive:
        members = {member.name.partition("/")[2]: member for member in archive}
        metadata = email.message_from_binary_file(archive.extractfile(members["PKG-INFO"]))
    assert [name for name in members if name.startswith("tests")] == []
    assert {"ffmcli/py.typed", "ffmcli/cli/main.py", "README.md"} <= members.keys()
    assert "ffmcli/kernels/signatures.json" in members
    assert "Programming Language :: Python :: 3.11" in metadata.get_all("Classifier")
