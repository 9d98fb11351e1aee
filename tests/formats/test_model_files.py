"""Tests of the model file formats of ffmcli, libffm and xLearn."""

import json
import os
import struct
import zipfile
import zlib
from dataclasses import fields, replace
from unittest import mock

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import make_ragged_rows, train_with_settings, write_rows

import ffmcli
from ffmcli.config.settings import Settings
from ffmcli.data.inputs import ArrayColumns
from ffmcli.errors import ModelFileError, UsageError
from ffmcli.formats import contents
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.record import TrainedHours, TrainingRecord, ValidationPoint
from ffmcli.models.trained import TrainedModel

TRAIN, TEST = GOLDEN_DIRECTORY / "train.ffm", GOLDEN_DIRECTORY / "test.ffm"


def parametrize_golden_files(pattern):
    return pytest.mark.parametrize(
        "path", sorted(GOLDEN_DIRECTORY.glob(pattern)), ids=lambda path: path.name
    )


def load_expected_output(path):
    return np.loadtxt(path.with_suffix(".out"))


@parametrize_golden_files("libffm*.model")
def test_libffm_model_matches_libffm_predictions(path):
    assert ffmcli.load(path).predict(TEST) == pytest.approx(load_expected_output(path), abs=1e-5)


@parametrize_golden_files("xl_*.model")
def test_xlearn_model_matches_xlearn_predictions(path):
    normalize = False if "nonorm" in path.name or "earlystop" in path.name else None
    data = TEST if "ffm" in path.name else GOLDEN_DIRECTORY / "test.svm"
    scores = ffmcli.load(path, normalize=normalize).predict(data, raw=True)
    assert scores == pytest.approx(load_expected_output(path), abs=1e-4)


@parametrize_golden_files("xl_*.txt")
def test_xlearn_text_model_matches_xlearn_predictions(path):
    expected = load_expected_output(path)
    if "ftrl" in path.name:  # xLearn scores with eight factors, and writes only six as text
        binary_model = ffmcli.load(path.with_suffix(".model"))
        latent = binary_model.weights()["latent"] * (np.arange(8) < 6)
        binary_model.trained.layout.tensors["latent"].write_rows(
            binary_model.trained.weights, latent
        )
        expected = binary_model.predict(TEST, raw=True)
    assert ffmcli.load(path).predict(TEST, raw=True) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("source", "file_format", "target"),
    [
        ("libffm_k6.model", "libffm", "libffm_k6.model"),
        ("libffm114_k4.model", "libffm-text", "libffm114_k4.model"),
        ("xl_linear.model", "xlearn", "xl_linear.model"),
        ("xl_fm_k6.model", "xlearn", "xl_fm_k6.model"),
        ("xl_ffm_ftrl.model", "xlearn", "xl_ffm_ftrl.model"),
        ("xl_ffm_sgd.model", "xlearn", "xl_ffm_sgd.model"),
        ("xl_linear.model", "xlearn-text", "xl_linear.txt"),
        ("xl_fm_k6.model", "xlearn-text", "xl_fm_k6.txt"),
        ("xl_ffm_k6.model", "xlearn-text", "xl_ffm_k6.txt"),
    ],
)
def test_export_is_byte_identical_to_libffm_and_xlearn_files(
    run, tmp_path, source, file_format, target
):
    run("export", GOLDEN_DIRECTORY / source, "binary_model", "--format", "binary")
    run("export", "binary_model", "exported_model", "--format", file_format)
    assert (tmp_path / "exported_model").read_bytes() == (GOLDEN_DIRECTORY / target).read_bytes()


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from(["binary", "text", "libffm", "libffm-text", "xlearn", "xlearn-text"]),
    st.sampled_from(["lr", "fm", "ffm"]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from(["binary", "regression"]),
)
def test_every_format_preserves_predictions(
    tmp_path_factory, file_format, model_type, factors, field_count, normalize, task
):
    directory = tmp_path_factory.getbasetemp()
    rows = [
        [(2 * field, 3 * feature_id, value) for field, feature_id, value in row]
        for row in make_ragged_rows(30, field_count, seed=factors)
    ]
    data = write_rows(directory / "drawn.ffm", rows)
    options = (
        {"model": "ffm", "dialect": "libffm"}
        if "libffm" in file_format
        else {"model": model_type, "task": task}
    )
    model = train_with_settings(data, factors=factors, normalize=normalize, epochs=2, **options)
    model.save(directory / "drawn.model", file_format)
    unrecorded = {"task": task, "normalize": normalize} if file_format == "xlearn-text" else {}
    loaded = ffmcli.load(directory / "drawn.model", **unrecorded)
    assert loaded.predict(data) == pytest.approx(model.predict(data), abs=2e-5)


@pytest.fixture(scope="module")
def model():
    return ffmcli.train(TRAIN, epochs=1)


def test_binary_format_loads_with_numpy(tmp_path, model):
    model.save(tmp_path / "m")
    with np.load(tmp_path / "m") as arrays:
        assert json.loads(arrays["header"].tobytes())["version"] == 3
        assert np.array_equal(arrays["latent"], model.weights()["latent"])
    assert zipfile.ZipFile(tmp_path / "m").testzip() is None


@pytest.mark.parametrize("file_format", ["binary", "text"])
def test_corrupted_byte_is_rejected(tmp_path, model, file_format):
    model.save(tmp_path / "m", file_format)
    content = (tmp_path / "m").read_bytes()
    for offset in [*range(0, len(content), 61), *range(len(content) - 50, len(content))]:
        (tmp_path / "bad").write_bytes(
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        )
        with pytest.raises(ModelFileError, match="bad: "):
            ffmcli.load(tmp_path / "bad", state=False)


@pytest.mark.parametrize(
    "name",
    ["binary", "text", "libffm_k4.model", "libffm114_k4.model", "xl_ffm.model", "xl_ffm.txt"],
)
def test_truncated_model_is_rejected(tmp_path, model, name):
    path = GOLDEN_DIRECTORY / name
    if not path.exists():
        model.save(path := tmp_path / "m", name)
    content = path.read_bytes()
    for size in [*range(0, len(content), 97), len(content) - 1]:
        if name.endswith(".txt") and b"v_" not in content[:size] and content[:size].endswith(b"\n"):
            continue  # indistinguishable from a complete linear model
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(ModelFileError, match="cut: "):
            ffmcli.load(tmp_path / "cut")


@pytest.mark.parametrize("file_format", ["binary", "text"])
def test_newer_format_version_is_rejected(tmp_path, model, file_format):
    with mock.patch.object(contents, "VERSION", 4):
        model.save(tmp_path / "m", file_format)
    with pytest.raises(ModelFileError, match=r"version 4.*Upgrade"):
        ffmcli.load(tmp_path / "m")


@pytest.mark.parametrize(
    "change",
    [
        lambda features: {"field_of": features.field_of + 9},
        lambda features: {"fallbacks": features.fallbacks + 999},
        lambda features: {"ids": features.ids * 0},
        lambda features: {"scales": features.scales[1:]},
    ],
)
def test_inconsistent_features_with_valid_checksum_are_rejected(tmp_path, model, change):
    invalid_features = replace(model.trained.features, **change(model.trained.features))
    with mock.patch.object(model.trained, "features", invalid_features):
        model.save(tmp_path / "m")
    with pytest.raises(ModelFileError, match="not consistent"):
        ffmcli.load(tmp_path / "m")


def test_compat_header_is_validated_before_allocation(tmp_path):
    (tmp_path / "m").write_bytes(struct.pack("<iiiB", 2**31 - 1, 4000, 1000, 1) + bytes(64))
    (tmp_path / "t").write_text("n 2000000000\nm 4000\nk 1000\nnormalization 1\nw0,0 1\n")
    for name in "mt":
        with pytest.raises(ModelFileError, match="truncated"):
            ffmcli.load(tmp_path / name)


def test_compat_model_with_nan_is_rejected(tmp_path):
    content = bytearray((GOLDEN_DIRECTORY / "libffm_k4.model").read_bytes())
    content[13:17] = struct.pack("<f", np.nan)
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(ModelFileError, match="NaN"):
        ffmcli.load(tmp_path / "m")


def test_assumed_xlearn_settings_are_reported_and_can_be_overridden(run):
    assert "assuming normalised rows" in run("predict", TEST, GOLDEN_DIRECTORY / "xl_fm.model").err
    result = run("predict", TEST, GOLDEN_DIRECTORY / "xl_ffm_nonorm.model", "--no-norm", "--raw")
    assert "assuming" not in result.err
    assert np.loadtxt(result.out.split()) == pytest.approx(
        load_expected_output(GOLDEN_DIRECTORY / "xl_ffm_nonorm"), abs=1e-4
    )
    with pytest.raises(UsageError, match="`normalize=False` contradicts"):
        ffmcli.load(GOLDEN_DIRECTORY / "libffm_k4.model", normalize=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "file_format", "reason"),
    [
        ({}, "libffm", "bias or linear"),
        ({"model": "fm"}, "libffm-text", "only binary FFM"),
        ({"model": "plm"}, "xlearn", "not plm"),
        ({"min_count": 60, "scale": False}, "xlearn", "`min_count`"),
        ({}, "xlearn-text", "`scale=False`"),
        ({"model": "poly2"}, "vectors", "hashed pairs"),
    ],
)
def test_format_rejects_unsupported_model(tmp_path, options, file_format, reason):
    with pytest.raises(ModelFileError, match=reason):
        ffmcli.train(TRAIN, epochs=1, **options).save(tmp_path / "m", file_format)
    assert not list(tmp_path.iterdir())


def test_vectors_format_lists_feature_names_and_weights(tmp_path, model):
    model.save(tmp_path / "v.tsv", "vectors")
    titles, *rows = (line.split("\t") for line in (tmp_path / "v.tsv").read_text().splitlines())
    assert titles[:3] == ["feature", "linear", "latent:field 0:0"]
    weights = model.weights(rows[5][0])
    assert np.float32(rows[5][1:]).tolist() == [weights["linear"], *weights["latent"].ravel()]


@pytest.mark.parametrize(
    ("file_format", "old", "new"),
    [
        ("binary", b"'shape': (", b"'shape':(("),
        ("text", b'"rows":300', b'"columns":4096'),
        ("text", b'"rows":300', b'"rows":"300"'),
        ("text", b'"factors":8,"regions":0', b'"factors":8.0,"regions":0'),
        ("text", b"bias.adagrad float32 1\n", b"bias.adagrad float32 1\n-"),
    ],
)
def test_malformed_contents_with_valid_checksum_are_rejected(
    tmp_path, model, file_format, old, new
):
    model.save(tmp_path / "m", file_format)
    content = (tmp_path / "m").read_bytes()
    assert old in content
    body = content.replace(old, new, 1)[: -8 if file_format == "binary" else -15]
    trailer_format = b"%08x" if file_format == "binary" else b"crc32 %08x\n"
    (tmp_path / "m").write_bytes(body + trailer_format % zlib.crc32(body))
    with pytest.raises(ModelFileError, match="truncated or damaged"):
        ffmcli.load(tmp_path / "m")


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"model": "poly2"}])
@pytest.mark.slow
def test_format_error_suggests_only_supported_formats(tmp_path, options):
    model = ffmcli.train(TRAIN, epochs=1, **options)
    with pytest.raises(ModelFileError) as raised:
        model.save(tmp_path / "m", "libffm")
    suggested_formats = str(raised.value).rpartition(": ")[2].rstrip(".").split(", ")
    assert ("xlearn" in suggested_formats) == ("scale" in options)
    for file_format in suggested_formats:
        model.save(tmp_path / file_format, file_format)


@pytest.mark.slow
def test_vectors_format_includes_field_weights(tmp_path):
    model = ffmcli.train(TRAIN, model="fwfm", factors=2, epochs=1)
    model.save(tmp_path / "v.tsv", "vectors")
    titles, *rows = (line.split("\t") for line in (tmp_path / "v.tsv").read_text().splitlines())
    assert titles[4:] == [f"field_weights:field {field}" for field in range(4)]
    for name, *cells in rows:
        assert np.array_equal(np.float32(cells[3:]), model.weights()["field_weights"][int(name[0])])


@pytest.mark.parametrize("name", ["binary", "libffm_k4.model", "xl_ffm.model"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_file_overwritten_during_load_is_rejected(tmp_path, model, name, is_finished):
    path, create_model = tmp_path / "m", TrainedModel.create_zeroed
    model.save(path) if name == "binary" else path.write_bytes(
        (GOLDEN_DIRECTORY / name).read_bytes()
    )
    content = path.read_bytes()
    os.utime(path, (1, 1))

    def overwrite_then_create(*arguments):
        path.write_bytes(content if is_finished else b"")
        return create_model(*arguments)

    with (
        mock.patch.object(TrainedModel, "create_zeroed", overwrite_then_create),
        pytest.raises(ModelFileError, match="changed while"),
    ):
        ffmcli.load(path)


def test_spec_is_written_under_released_keys():
    spec = ModelSpec("fm", "regression", 1, 2, 3, False, "xlearn", 4.0, 5.0)
    expected = {
        "kind": "fm",
        "task": "regression",
        "factors": 1,
        "regions": 2,
        "pair_bits": 3,
        "normalize": False,
        "dialect": "xlearn",
        "label_mean": 4.0,
        "label_scale": 5.0,
    }
    assert spec.to_json() == expected
    assert len(expected) == len(fields(spec))
    assert ModelSpec.from_json(dict(reversed(expected.items()))) == spec
    assert ModelSpec.from_json({}) == ModelSpec()
    with pytest.raises(TypeError):
        ModelSpec.from_json({"unknown": 1})


def test_record_is_written_under_released_keys():
    point = ValidationPoint(1.0, 0.5, {"logloss": 0.25})
    point_json = {"epoch": 1.0, "train_loss": 0.5, "valid_logloss": 0.25}
    record = TrainingRecord(
        10,
        20,
        2.0,
        ArrayColumns(3, [[0], [3]]),
        Settings(),
        (point,),
        point,
        True,
        ([7.0], [10]),
        (0.1, 0.9),
        (TrainedHours(7, 7, [123]),),
        5,
        (1.5,),
    )
    expected = {
        "rows": 10,
        "rows_seen": 20,
        "epochs": 2.0,
        "columns": {"width": 3, "fields": [[0], [3]]},
        "settings": mock.ANY,
        "history": [point_json],
        "kept": point_json,
        "held_out": True,
        "hours": [[7.0], [10]],
        "tempering": [0.1, 0.9],
        "batches": [[7, 7, [123]]],
        "initial_rows": 5,
        "entries_by_idle_days": [1.5],
    }
    content = json.loads(json.dumps(record.to_json()))
    assert content == expected
    assert len(expected) == len(fields(record))
    assert TrainingRecord.from_json(content) == record
