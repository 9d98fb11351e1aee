"""Tests of the documentation.

Code blocks tagged `sh` or `python` are run. Those that install packages or need a cluster are
tagged `bash` and skipped.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, ROOT, SAMPLE_DIRECTORY
from synthetic import write_rows

import ffmcli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(
        f"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if extract_code_blocks(page, "sh") + extract_code_blocks(page, "python")
    ],
    ids=lambda page: page.name,
)
def test_documented_examples_run(tmp_path, page):
    (tmp_path / "sample_data").symlink_to(SAMPLE_DIRECTORY)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, program in ("sh", ["bash", "-e"]), ("python", [sys.executable]):
        result = subprocess.run(
            [*program, "-c", "\n".join(extract_code_blocks(page, language))],
            cwd=tmp_path,
            env=os.environ | {"PATH": search_path, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "options", [{}, {"min_count": 45}, {"normalize": False}, {"task": "regression"}]
)
def test_documented_numpy_scorer_matches_predict(tmp_path, options):
    model, namespace = ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", **options), {}
    model.save(tmp_path / "m")
    exec(extract_code_blocks(ROOT / "docs" / "formats.md", "python")[0], namespace)
    predict = namespace["load_ffm"](tmp_path / "m")
    rows = [
        [
            (int(field), int(feature_id), float(value))
            for field, feature_id, value in (entry.split(":") for entry in line.split()[1:])
        ]
        for line in (GOLDEN_DIRECTORY / "test.ffm").read_text().splitlines()
    ]
    assert np.allclose(
        list(map(predict, rows)), model.predict(GOLDEN_DIRECTORY / "test.ffm"), atol=1e-5
    )


@pytest.mark.parametrize("ids_by_field", [False, True])
def test_documented_numpy_scorer_handles_constant_and_numeric_features(tmp_path, ids_by_field):
    random, offset = np.random.default_rng(0), 0 if ids_by_field else 100
    rows = [
        [
            (0, first_id, 1),
            (1, offset + second_id, 1),
            (2, 2 * offset, 1990 + year_offset),
            (3, 3 * offset, 2),
        ]
        for first_id, second_id, year_offset in random.integers(20, size=(600, 3)).tolist()
    ]
    model, namespace = ffmcli.train(write_rows(tmp_path / "train.ffm", rows), epochs=3), {}
    features = model.trained.features
    assert (len(features.constants), len(features.numbers)) == (1, 1)
    assert features.ids_by_field == ids_by_field
    model.save(tmp_path / "m")
    exec(extract_code_blocks(ROOT / "docs" / "formats.md", "python")[0], namespace)
    rows = [rows[0], rows[1][:3], [*rows[2][:3], (3, 999, 5)], [(0, 998, 3), *rows[3][1:]]]
    expected = model.predict(write_rows(tmp_path / "test.ffm", rows))
    assert list(map(namespace["load_ffm"](tmp_path / "m"), rows)) == pytest.approx(
        expected, abs=1e-5
    )


def test_command_reference_is_up_to_date():
    script, utf8_environment = ROOT / "tests" / "reference.py", os.environ | {"PYTHONUTF8": "1"}
    expected = subprocess.check_output(
        [sys.executable, script], env=utf8_environment, encoding="utf-8"
    )
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == expected, "run make docs"


def test_links_resolve_and_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")
