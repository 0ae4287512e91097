import gzip
import io
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from impl import data
from impl.data.formats import files
from impl.data.reading import read

X = np.random.default_rng(0).integers(0, 256, (50, 8, 8), np.uint8)
Y = np.arange(50, dtype=np.uint8) % 3
SPLITS = {"train": slice(40), "test": slice(40, None)}
PIXELS = [f"pixel{i}" for i in range(64)]
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    kind = {"|u1": 0x08, ">f4": 0x0D, ">i4": 0x0C}[array.dtype.str]
    return struct.pack(f">2xBB{array.ndim}I", kind, array.ndim, *array.shape) + array.tobytes()


def idx_files(name, encode=bytes, test="t10k", x=X, y=Y):
    return {
        name.format(split.replace("test", test), kind, values.ndim): encode(idx(values[rows]))
        for split, rows in SPLITS.items()
        for kind, values in (("images", x), ("labels", y))
    }


def npz(x=X, y=Y, save=np.savez, **changes):
    arrays = {
        f"{k}_{split}": v[rows] for split, rows in SPLITS.items() for k, v in (("x", x), ("y", y))
    }
    save(content := io.BytesIO(), **{k: v for k, v in (arrays | changes).items() if v is not None})
    return {"d.npz": content.getvalue()}


def csv_files(row=lambda x, y: [y, *x], header=None, join=",", end="\n", encode=str.encode, top=""):
    def text(rows):
        lines = [row(x.ravel().tolist(), int(y)) for x, y in zip(X[rows], Y[rows], strict=True)]
        lines = [header, *lines] if header else lines
        return top + "".join(join.join(map(str, line)) + end for line in lines)

    return {f"{split}.csv": encode(text(rows)) for split, rows in SPLITS.items()}


def with_line(number, change, name="train.csv"):
    contents = csv_files()
    lines = contents[name].decode().splitlines()
    lines[number - 1] = ",".join(change(lines[number - 1].split(",")))
    return contents | {name: "\n".join(lines).encode()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(contents):
        for name, content in contents.items():
            Path("d", name).parent.mkdir(parents=True, exist_ok=True)
            Path("d", name).write_bytes(content)
        return Path("d")

    return folder


PLAIN = idx_files("{}-{}-idx{}-ubyte")
SAME_DATA = {
    "idx": PLAIN,
    "gzip": idx_files("{}-{}-idx{}-ubyte.gz", gzip.compress),
    "gzip with no suffix": idx_files("{}-{}-idx{}-ubyte", gzip.compress),
    "suffix with no gzip": idx_files("{}-{}-idx{}-ubyte.gz"),
    "gzip twice": idx_files("{}-{}-idx{}-ubyte.gz", lambda x: gzip.compress(gzip.compress(x))),
    "dotted": idx_files("{}-{}.idx{}-ubyte") | {f"._{IMAGES}": b"junk"},
    "torchvision": idx_files("MNIST/raw/{}-{}-idx{}-ubyte")
    | idx_files("MNIST/raw/{}-{}-idx{}-ubyte.gz", gzip.compress),
    "emnist": idx_files("emnist-digits-{}-{}-idx{}-ubyte", test="test"),
    "qmnist": idx_files(
        "qmnist-{}-{}-idx{}-int", test="test", y=np.stack([Y, Y + 5], 1).astype(">i4")
    ),
    "floats": idx_files("{}-{}-idx{}-float", x=X.astype(">f4")),
    "npz": npz(),
    "npz, channels last": npz(X[..., None].astype(float), Y[:, None], np.savez_compressed),
    "npz, flat and one-hot": npz(X.reshape(50, 64), np.eye(3)[Y]),
    "npz, column-major": npz(x_train=np.asfortranarray(X[:40])),
    "csv": csv_files(),
    "csv with a header": csv_files(header=["digit", *PIXELS]),
    "csv with numbered columns": csv_files(header=range(65)),
    "label last": csv_files(lambda x, y: [*x, y], [*PIXELS, " Label"]),
    "pandas's index": csv_files(lambda x, y: [7, y, *x], ["", "label", *PIXELS]),
    "named classes": csv_files(lambda x, y: [["cat", "dog", '"x, y"'][y], *x]),
    "quoted": csv_files(lambda x, y: [f'"{each}"' for each in (y, *x)]),
    "decimal commas": csv_files(lambda x, y: [f"{each},0" for each in (y, *x)], join=";"),
    "excel": csv_files(
        header=["label", *PIXELS], join=";", end=";;\r\n;;;\r\n", top="\ufeffsep=;\n"
    ),
    "unicode text": csv_files(join="\t", end="\r\n", encode=lambda text: text.encode("utf-16")),
    "title and margin": csv_files(lambda x, y: ["", y, *x], end="\r", top="Digits, 2024 edition\r"),
    "a folder for each file": {f"{name}/{name}": content for name, content in PLAIN.items()},
    "names as bytes": npz(y=np.array([b"a", b"b", "ç".encode()])[Y]),
    "an id and y": csv_files(lambda x, y: [7, *x, y], ["sample_id", *PIXELS, "y"]),
    "an id after the label": csv_files(lambda x, y: [y, 7, *x], ["label", "ID", *PIXELS]),
    "an index and an id": csv_files(lambda x, y: [7, "a7", y, *x], ["", "id", "digit", *PIXELS]),
    "digits and letters": csv_files(lambda x, y: ["1AB"[y], *x]) | {"latest.csv": b""},
    "empty column": csv_files(lambda x, y: [y, "", *x]),
    "csv, gzipped": csv_files(encode=lambda text: gzip.compress(text.encode())),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_every_form_gives_the_same_data(folder, name):
    loaded = read(folder(SAME_DATA[name]))
    for split, rows in zip((loaded.train, loaded.test), SPLITS.values(), strict=True):
        np.testing.assert_array_equal(split.inputs, X[rows, None], strict=True)
        np.testing.assert_array_equal(split.labels, Y[rows].astype(np.int64), strict=True)
    assert (loaded.num_classes, loaded.held_out) == (3, False)


def test_a_last_line_that_is_no_total_is_a_sample(folder):
    for last in (b"c,8,11", b"a,8,12"):
        loaded = read(folder({"x.csv": b"a,1,2\nb,3,4\n" * 2 + last}))
        assert len(loaded.train.labels) + len(loaded.test.labels) == 5


def test_data_is_standardised_by_its_training_part(folder):
    train, test = data.load(folder(npz()))
    expected = (X[40:, None] - X[:40].mean()) / X[:40].std()
    np.testing.assert_allclose(
        test.tensors[0].numpy(), expected.astype("f"), atol=1e-6, strict=True
    )
    assert len(train) == 40


def test_a_table_of_measurements_is_standardised_column_by_column(folder):
    contents = csv_files(lambda x, y: [y, x[0] * 1e3, x[1] / 1e3, 5], ["kind", "a", "b", "c"])
    inputs = data.load(folder(contents))[0].tensors[0].numpy()
    assert [*inputs.mean(0), *inputs.std(0)] == pytest.approx([0, 0, 0, 1, 1, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("contents", "path"),
    [
        (csv_files(), "train.csv"),
        ({"all.csv": csv_files()["train.csv"]}, ""),
        (npz(x_test=None, y_test=None), "d.npz"),
        (PLAIN, IMAGES),
    ],
)
def test_one_file_gets_a_seeded_hold_out(folder, contents, path):
    loaded = read(folder(contents) / path)
    order = np.random.default_rng(0).permutation(40)
    for split, rows in ((loaded.test, order[:8]), (loaded.train, order[8:])):
        assert (split.inputs[:, 0] == X[rows]).all()
        assert (split.labels == Y[rows]).all()
    assert "20% of its samples are a hold-out" in loaded.describe()


def spoilt(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


def lying_npz():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10**12, 8)}
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in ("x_train.npy", "y_train.npy"):
            archive.writestr(name, header.getvalue())
    return {"d.npz": content.getvalue()}


HUGE = struct.pack(">2xBB3I", 8, 3, 2**32 - 1, 1000, 1000) + bytes(100)
FAULTS = {
    f"{IMAGES}: its header claims 2560 bytes .* only 2559. It is truncated": PLAIN
    | {IMAGES: PLAIN[IMAGES][:-1]},
    f"{IMAGES}: it is truncated": PLAIN | {IMAGES: gzip.compress(PLAIN[IMAGES])[:-20]},
    f"{LABELS}: it is truncated": PLAIN | {LABELS: PLAIN[LABELS][:6]},
    f"{LABELS}: its header .* holds more": PLAIN | {LABELS: PLAIN[LABELS] + b"\0"},
    f"{IMAGES}: its header claims 4294967295000000 bytes": PLAIN | {IMAGES: gzip.compress(HUGE)},
    r"d.npz \(x_train\): its header claims 8000000000000 bytes": lying_npz(),
    f"{IMAGES}.gz: it is an HTML page": {f"{IMAGES}.gz": b"\n<!DOCTYPE html><title>404</title>"},
    f"{IMAGES}: it is empty": PLAIN | {IMAGES: b""},
    f"{IMAGES}: it is not an IDX file": PLAIN | {IMAGES: b"Not found"},
    f"{IMAGES}: it has no labels": {IMAGES: PLAIN[IMAGES]},
    f"{LABELS}: it has 39 labels, but {IMAGES} has 40": PLAIN | {LABELS: idx(Y[:39])},
    f"{LABELS}, sample 1: the label 255 is out of range": PLAIN
    | {LABELS: idx(spoilt(Y[:40], 1, 255).astype("u1"))},
    r"d.npz \(y_test\), sample 2: the label 3 is out of range": npz(y=spoilt(Y, 42, 3)),
    r"d.npz \(y_train\), sample 0: the label -1 is out of range": npz(y=spoilt(Y, 0, -1)),
    r"d.npz \(y_train\), sample 5: the label nan is not a whole": npz(y=spoilt(Y, 5, np.nan)),
    r"d.npz \(x_train\), sample 7: a value is NaN": npz(spoilt(X, (7, 1, 1), np.nan)),
    r"d.npz \(x_test\), sample 0: a value is infinite": npz(spoilt(X, (40, 1, 1), 1e300)),
    r"d.npz \(x_test\): its samples have shape \(1, 8, 4\)": npz(x_test=X[40:, :, :4]),
    r"d.npz \(x_train\): it holds object values. They would have to be unpickled": npz(
        X.astype(object)
    ),
    "d.npz: it has no y_test": npz(y_test=None),
    "d.npz: it is truncated or damaged": {"d.npz": npz()["d.npz"][:-40]},
    "d.npz: it is a pickle": {"d.npz": pickle.dumps(X)},
    "train.csv: it has no labels: its first column is named like": csv_files(
        lambda x, y: x, PIXELS
    ),
    "train.csv: it has no labels: its 64 columns": csv_files(lambda x, y: x),
    "train.csv: it seems to have no labels: all are 0": csv_files(lambda x, y: [0, *x[:5]]),
    "train.csv: no column is named as the labels": csv_files(lambda x, y: [0.5, *x[:5]]),
    "test.csv: it has no labels": csv_files() | {"test.csv": csv_files(lambda x, y: x)["test.csv"]},
    "test.csv: it has no labels, being one column short": {
        "train.csv": b"0,5,6\n1,7,8",
        "test.csv": b"5,6",
    },
    "test.csv: its column 2 .'b'. stands where train.csv has 'a'": {
        "train.csv": b"label,a,b\n0,1,2\n1,2,3",
        "test.csv": b"label,b,a\n0,1,2",
    },
    "train.csv:40: it has 30 values, not 65. The file is truncated": with_line(
        40, lambda x: x[:30]
    ),
    "train.csv:1: it has 30 values, not 65": with_line(1, lambda x: x[:30]),
    "train.csv:3: a value is NaN": with_line(3, lambda x: [*x[:-1], "NaN"]),
    "train.csv:1: a value is NaN or missing, in column 2": with_line(
        1, lambda x: [x[0], "n/a", *x[2:]]
    ),
    "train.csv:35: a value is NaN or missing": with_line(35, lambda x: [x[0], "", *x[2:]]),
    "train.csv:4: column 1 holds 'Total', not a number": with_line(4, lambda x: ["Total", *x[1:]]),
    "test.csv:2: the label 12 is out of range": with_line(2, lambda x: ["12", *x[1:]], "test.csv"),
    "x.csv:1: the label 'cat' is also spelt 'Cat'": {"x.csv": b"cat,1,2\ndog,3,4\nCat,5,6"},
    "x.csv:1: in 1,234, a mark may group thousands": {"x.csv": b"0\t1,234\t7\n1\t999\t8"},
    "x.csv:1: in 2,5 and 1.5, a mark may group": {"x.csv": b"0;2,5\n1;1.5"},
    "x.csv:41: in 1,041, a mark may group": {"x.csv": b"0,900,1\n1,910,2\n" * 20 + b'0,"1,041",3'},
    "test.csv: it has no header, but": {
        "train.csv": b"a,b,label\n1,2,0\n0,3,1",
        "test.csv": b"1,2,0",
    },
    "x.csv:121: the label 5 is out of range": {"x.csv": b"0,1\n1,2\n2,3\n" * 40 + b"5,4"},
    "x.csv: it seems to have no labels: no two": {
        "x.csv": b"y,a\n" + b"".join(b"%d,1\n" % i for i in range(30))
    },
    "d: t10k-labels-idx1-ubyte looks like a test part": {
        name: content for name, content in PLAIN.items() if "t10k-images" not in name
    },
    "d: val.csv looks like a test part": {"train.csv": b"0,1\n1,2", "val.csv": b"0,1"},
    "d.npz: test_x looks like a test part": npz(x_test=None, y_test=None, test_x=X),
    "x.csv:41: it has 3 values, not 2": {"x.csv": b"0,2,\n1,3,\n" * 20 + b"0,1,2"},
    "train.csv: it is no table": {"train.csv": b"just words\n"},
    'd: it needs one file with "train"': {"a.csv": b"", "b.csv": b""},
    r"d: it has several data sets \(a, b\)": {"a/x.csv": b"", "b/x.csv": b""},
    "d: it has no data set": {"notes.txt": b""},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_file(folder, message):
    with pytest.raises(data.DataError, match=f"^(d/)?{message}") as caught:
        read(folder(FAULTS[message]))
    assert "\n" not in str(caught.value)


def test_a_false_header_is_refused_before_memory_is_asked_for(folder, monkeypatch):
    monkeypatch.delattr(files, "np")
    with pytest.raises(data.DataError, match="header claims"):
        read(folder(PLAIN | {IMAGES: HUGE}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["idx", "gzip", "npz", "npz, channels last", "excel"]), st.data())
def test_any_damage_is_harmless_or_refused_in_one_line(folder, name, draws):
    contents = dict(SAME_DATA[name])
    victim = draws.draw(st.sampled_from(sorted(contents)))
    at = draws.draw(st.integers(-150, 150)) % len(contents[victim])
    rest = contents[victim][at + draws.draw(st.sampled_from([0, 1, 10**6])) :]
    contents[victim] = contents[victim][:at] + draws.draw(st.binary(max_size=1)) + rest
    try:
        outcome = [read(folder({f"{name}/{k}": v for k, v in contents.items()}) / name)]
    except data.DataError as error:
        outcome = str(error).splitlines()
    assert len(outcome) == 1
