import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, ROOT

from ffmcli.analysis.plots import compute_calibration_curve
from ffmcli.losses.metrics import ScoredRows

EVALUATE = "evaluate", GOLDEN_DIRECTORY / "test.ffm", GOLDEN_DIRECTORY / "xl_ffm.model"


def read_svg_texts(path):
    return {element.text for element in ElementTree.parse(path).iterfind(".//{*}text")}


@pytest.mark.parametrize(("name", "magic_bytes"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_extension_selects_file_format(run, tmp_path, name, magic_bytes):
    run(*EVALUATE, "--plot", name)
    assert (tmp_path / name).read_bytes().startswith(magic_bytes)


@pytest.mark.filterwarnings("error")
def test_names_are_rendered_literally(run, tmp_path):
    (tmp_path / "t.csv").write_text(
        "y,$\\frac$,都市,a\x07<b>\n" + "1,a,b,c\n0,d,e,f\n0,a,e,c\n" * 9
    )
    run("train", "t.csv", "_$x^$", "--label", "y", "-p", "t.csv", "-t", 2)
    run("inspect", "_$x^$", "--plot", "model.svg")
    run("inspect", "_$x^$", "--plot", "model.png")
    assert {"$\\frac$", "都市", "a\\x07<b>", "chosen: epoch 2"} <= read_svg_texts("model.svg")
    run("evaluate", "t.csv", "_$x^$", "--plot", "roc.svg")
    assert "AUC 1.000  _$x^$" in read_svg_texts("roc.svg")


def test_regression_and_models_without_pairs_or_history(run):
    run(
        "evaluate",
        GOLDEN_DIRECTORY / "test_reg.ffm",
        GOLDEN_DIRECTORY / "xl_ffm_reg.model",
        "--plot",
        "a.svg",
    )
    assert {"Errors", "Calibration"} <= read_svg_texts("a.svg")
    run("inspect", GOLDEN_DIRECTORY / "xl_linear.model", "--plot", "b.svg")
    assert "Strongest features" in read_svg_texts(
        "b.svg"
    ) and "Learning curves" not in read_svg_texts("b.svg")
    assert (
        "--data"
        in run("inspect", GOLDEN_DIRECTORY / "libffm_k4.model", "--plot", "c.svg", code=2).err
    )


def test_calibration_curve_weights_rows_and_bins_ties_together():
    rows = ScoredRows("regression", *np.array([[1.0, 1, 1, 5], [0, 2, 4, 7], [1, 1, 2, 4]]))
    assert np.array(compute_calibration_curve(rows)).tolist() == [[1, 5], [2.5, 7]]


@pytest.mark.parametrize("command", [("evaluate", "junk", "junk"), ("inspect", "junk")])
def test_plot_errors_are_reported_before_input_is_read(run, tmp_path, monkeypatch, command):
    (tmp_path / "junk").write_text("neither rows nor a model")
    assert ".png" in run(*command, "--plot", "a.doc", code=2).err
    assert "cannot write" in run(*command, "--plot", "nowhere/a.png", code=1).err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (line,) = run(*command, "--plot", "a.png", code=1).err.splitlines()
    assert "pip install 'ffmcli[plot]'" in line


def test_without_a_plot_matplotlib_is_not_imported():
    for arguments in EVALUATE, ("inspect", EVALUATE[2]):
        command = [sys.executable, "-X", "importtime", "-m", "ffmcli", *arguments]
        imports = subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stderr
        assert b"numpy" in imports and b"matplotlib" not in imports
