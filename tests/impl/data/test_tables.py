import gzip
import pickle
import subprocess
import sys
import warnings
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from impl import data
from impl.data.formats.tables import delimited
from impl.data.reading import read, read_frames

pytestmark = pytest.mark.filterwarnings("error")  # Each test expects the warnings that it gets.

N = 40
ORDER = np.random.default_rng(0).permutation(N)
TEST, TRAIN = ORDER[:8], ORDER[8:]
A, B = np.random.default_rng(1).uniform(-3000, 3000, (2, N)).round(2)
KIND = np.resize(["cat", "dog", "eel"], N)
BIT = np.resize([0, 0, 1, 1, 0], N)
NAMES = [f"Person {i}" for i in range(N)]
PETS = {"a": A, "b": B, "kind": KIND}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(columns, **options):
    return pd.DataFrame(columns).to_csv(**{"index": False} | options)


def saved(content, name="t.csv"):
    content = text(content) if isinstance(content, dict) else content
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def changed(values, row, value):
    return [*values[:row], value, *values[row + 1 :]]


def in_file_order(loaded, field):
    values = np.concatenate([getattr(part, field) for part in (loaded.test, loaded.train)])
    return values[np.argsort(ORDER)]


def assert_holds(loaded, features, labels):
    inputs = np.stack(features, 1).astype("f")
    np.testing.assert_array_equal(in_file_order(loaded, "inputs"), inputs)
    names = [loaded.class_names[i] for i in in_file_order(loaded, "labels")]
    assert names == [str(label) for label in labels]


def spelt(form, swap=("", ""), **options):
    numbers = {k: [form.format(x).translate(str.maketrans(*swap)) for x in PETS[k]] for k in "ab"}
    return text(PETS | numbers, **options)


def parquet(columns, **options):
    return pd.DataFrame(columns).to_parquet(**options)


SAME_PETS = {
    "plain": PETS,
    "no header": text(PETS, header=False),
    "text first": {"kind": KIND, "a": A, "b": B},
    "pandas's index": text(PETS, index=True),
    "pandas's numbered header": text(dict(enumerate(PETS.values())), index=True),
    "numbered header, no index": text({0: KIND, 1: A, 2: B}),
    "years as titles": {"kind": KIND, "2023": A, "2024": B},
    "identifiers anywhere": {"a": A, "user_id": BIT, "b": B, "kind": KIND, "OrderID": ORDER},
    "no label name": {"paid": A, "y (%)": B, "kind": KIND},
    "class_id": {"class_id": KIND, "a": A, "b": B},
    "decimal commas": spelt("{:.2f}", (".", ","), sep=";"),
    "quoted decimal commas": spelt("{:.2f}", (".", ",")),
    "comments": "# pets,2024\n" + text(PETS),
    "a long preamble": "# a licence, and so on\n" * 40 + text(PETS, header=False),
    "a repeated preamble": "# a,b,kind\n" * 40 + text(PETS, header=False),
    "joined files from NumPy": "".join(
        "# " + text({k: v[i : i + 20] for k, v in PETS.items()}) for i in (0, 20)
    ),
    "spaces before quotes": text(PETS, quoting=1).replace(",", ", "),
    "joined files": "".join(
        "\ufeff" + text({k: v[i : i + 20] for k, v in PETS.items()}) for i in (0, 20)
    ),
    "a line break in a title": {"a\n(kg)": A, "b": B, "kind": KIND},
    "uneven margins": text(PETS).replace("cat\n", "cat,,\n"),
    "parquet": parquet(PETS),
    "parquet, gzipped": gzip.compress(parquet(PETS), mtime=0),
    "parquet with types": parquet(
        {"a": pd.array(A), "b": B.astype(str), "c": pd.Categorical(KIND)}
    ),
    "parquet with an index": pd.DataFrame(PETS, index=ORDER).to_parquet(),
}


@pytest.mark.parametrize("name", SAME_PETS)
def test_every_way_of_saving_gives_the_same_samples(name):
    assert_holds(read(saved(SAME_PETS[name])), [A, B], KIND)


FORMATTED = {
    "thousands": spelt("{:,.2f}"),
    "German": spelt("{:,.2f} €", (",.", ".,"), sep=";"),
    "French": spelt("{:,.2f}", (",.-", "\u202f,\u2212"), sep="\t"),
    "Swiss": spelt("{:,.2f}", (",", "'"), sep=";"),
    "dollars": spelt("${:,.2f}"),
    "percent": spelt("{}%"),
    "a unit": spelt("{} kg"),
    "a unit with no space": spelt("{}m/s"),
    "accounting": PETS | {"a": [f"({-x:,})" if x < 0 else x for x in A]},
    "a short table": {"a": ["$5", "$6", "$7", "$8", "$9", "$9"], "b": B[:6], "kind": KIND[:6]},
}


@pytest.mark.parametrize(("label", "regression"), [(None, False), ("kind", False), ("a", True)])
@pytest.mark.parametrize("name", FORMATTED)
def test_formatted_numbers_are_refused_with_the_cause(name, label, regression):
    with pytest.raises(data.DataError, match=r"t.csv:\d+: column 1 .* without units or grouping"):
        read(saved(FORMATTED[name]), label, regression=regression)


def with_row(*cells):
    return text(PETS) + ",".join(map(str, cells)) + "\n"


def with_subtotals():
    halves = [pd.DataFrame(PETS)[i : i + 20] for i in (0, 20)]
    sums = [pd.DataFrame([[x.a.sum(), x.b.mean(), "Subtotal"]], columns=x.columns) for x in halves]
    return text(pd.concat([halves[0], sums[0], halves[1], sums[1]]))


LEFT_OUT = {
    "t.csv:42: left out 1 row with totals": with_row(A.sum(), B.sum(), "Total"),
    "1 row with totals or means": with_row(A.sum(), "", "合計"),
    "1 row with totals or": with_row(A.mean(), B.mean(), "Mittelwert"),
    "1 row with totals": with_row(A.sum(), B.sum(), ""),
    "left out 1 row with totals or": with_row(A.sum(), B.mean(), "Yhteensä"),
    "t.csv:2: left out 1 row with totals": text(PETS).replace("\n", f"\n{A.sum()},,All\n", 1),
    "2 rows with totals": with_row(1, 2, "Grand total") + "3,4,Average\n",
    "t.csv:22: left out 2 rows with totals": with_subtotals(),
    "t.csv:42: left out 1 row with only a remark": with_row("Source: a survey"),
    "1 row with only a remark": with_row("", "", "See the notes"),
    "t.csv:42: left out 1 row without a label in column 3": with_row(1, 2, ""),
    "2 rows without a label": with_row(1, 2, "NA") + "3,4,?\n",
    "2 rows without a label in": with_row(1, 2, "-") + "3,4,#REF!\n",
    r"left out as free text: column 1 \('name'\)": {"name": changed(NAMES, 3, NAMES[4])} | PETS,
    "left out as free text: column 4": PETS | {"note": [f'"{x}",\n\nand so on' for x in NAMES]},
    "left out as dates or times: column 4": PETS | {"day": np.resize(["1/2/24", "3/2/24"], N)},
    "left out as dates or times: column 1": {"day": pd.date_range("2024", periods=N)} | PETS,
    "left out as free text: column 4 .'day": PETS | {"day": [f"Mar 3, {x}" for x in ORDER + 1980]},
    "left out as row numbers: column 1": text({"n": range(1, N + 1)} | PETS, header=False),
    "left out as identifiers: column 4": PETS | {"Sample No.": ORDER + 10**9},
    "left out as empty: column 4": PETS | {"spare": ""},
    "left out as the labels' names": {"a": A, "b": B, "label": KIND, "label_name": KIND},
}


@pytest.mark.parametrize("warning", LEFT_OUT)
def test_what_is_no_sample_or_no_feature_is_left_out_with_a_warning(warning):
    with pytest.warns(UserWarning, match=warning) as caught:
        loaded = read(saved(LEFT_OUT[warning]))
    assert_holds(loaded, [A, B], KIND)
    assert "Left out" in loaded.describe()
    assert caught[0].filename == __file__


KIND_FIRST = {"kind": KIND, "a": A, "b": B}
COLOURS = np.where(BIT, "#f00", "#00f")
COMMENTS = [
    "# checked, twice, by hand",
    "# 1,2,3,4,5",
    "#####",
    "## batch 2, June",
    "#\tnote",
    "#\tnote, 1, 2",
    "  # batch 2, June",
    "\t# batch 2",
    "#checked by Ann, 2020",
    "#checked by Ann, 2020, June",
    '# Ann said, "these are',
    '#Ann said, "these are',
    '"# saved, by a ""spreadsheet""",,',
]


def with_comments(content, first, second):
    lines = content.splitlines()
    return "\n".join([*lines[:4], first, *lines[4:35], second, *lines[35:]])


@pytest.mark.parametrize(
    ("columns", "comment", "options"),
    [
        *((PETS, comment, {}) for comment in [*COMMENTS, "#1.5,2,cat", "#a,b,kind"]),
        *((KIND_FIRST, comment, {"header": False}) for comment in [*COMMENTS, "#cat,1,2"]),
        (KIND_FIRST, '#"cat","1","2"', {"quoting": 1}),
        (PETS, "#\tnote", {"sep": "\t"}),
        (PETS, "#one, two, three", {"sep": ";"}),
    ],
)
def test_comments_among_the_rows_are_left_out_with_a_warning(columns, comment, options):
    file = saved(with_comments(text(columns, **options), comment, comment))
    with pytest.warns(UserWarning, match="t.csv:5: left out 2 rows with a comment after #"):
        assert_holds(read(file), [A, B], KIND)


@pytest.mark.parametrize(
    ("labels", "first", "second"),
    [
        (KIND, '# Ann said, "these are', '# doubtful"'),
        (COLOURS, "# #0f0,1,2", "#checked by Ann, 1, 2"),
        (COLOURS, "#\tnote", "#see above,here,too"),
        (np.where(BIT, 'cat; "wild', "dog"), "# one, 1, 2", "# two, 1, 2"),
    ],
)
def test_comments_neither_hide_samples_nor_become_some(labels, first, second):
    content = "label,a,b\n" + "".join(map("{},{},{}\n".format, labels, A, B))
    with pytest.warns(UserWarning, match="t.csv:5: left out 2 rows with a comment after #"):
        assert_holds(read(saved(with_comments(content, first, second))), [A, B], labels)


def test_a_first_sample_that_is_commented_out_is_warned_of():
    with pytest.warns(UserWarning, match="t.csv:1: left out 1 row with a comment after #"):
        assert_holds(read(saved("#1.5,2,cat\n" + text(PETS, header=False))), [A, B], KIND)


@pytest.mark.parametrize(
    "top",
    [
        "# columns: cap, class\ncap,label\n",
        "#hat,label\ncap,label\n",
        "# licence\n" * 40 + "cap,label\n",
        "# a licence, and so on, and so forth\n" * 20 + "cap,label\n",
        "#licence; and so on\n" * 40 + "cap,label\n",
        "# Mushrooms, by Ann\n# cap,label\n",
        "#cap,label\n",
        '# Ann said, "these are\ncap,label\n',
    ],
    ids=range(8),
)
def test_a_leading_comment_is_the_header_only_if_none_follows(top):
    loaded = read(saved(top + text({"cap": np.where(BIT, "x", "f"), "k": KIND}, header=False)))
    assert_holds(loaded, [1 - BIT, BIT], KIND)
    assert "2 categories in column 1 ('cap')" in loaded.describe()


@pytest.mark.parametrize("title", ["#", "# of legs", "#legs"])
def test_the_first_title_may_start_with_a_hash(title):
    assert_holds(read(saved({title: BIT, "a": A}), title), [A], BIT)


def test_quotes_keep_a_hash_from_starting_a_comment():
    labels = np.where(BIT, "# of rooms", "area")
    assert_holds(read(saved(text({"label": labels, "a": A}, quoting=2))), [A], labels)
    for labels in (np.where(BIT, "one\n# two, 2", "three"), np.where(BIT, "one\n#", "two")):
        assert_holds(
            read(saved({"id": [f"#{x}" for x in ORDER], "y": labels, "a": A})), [A], labels
        )
        assert_holds(read(saved({"a": A, "y": labels})), [A], labels)


def test_values_may_start_with_a_hash_but_only_some_doing_so_is_warned_of():
    assert_holds(read(saved({"label": COLOURS, "a": A})), [A], COLOURS)
    for other, sep in (("#ff0000", ","), ("#1 red", ","), ("#", ","), ("#", "\t")):
        colours = np.where(BIT, other, "red")
        with pytest.warns(UserWarning, match="t.csv:4: it starts with #, but was read as a sample"):
            assert_holds(read(saved(text({"label": colours, "a": A}, sep=sep))), [A], colours)


@pytest.mark.parametrize("label", ["mark", " MARK", 1, -2])
def test_label_is_a_name_or_a_position(label):
    loaded = read(saved({"class": A, "Mark": BIT, "b": B}), label)
    assert_holds(loaded, [A, B], BIT)
    assert "The labels are in column 2 ('Mark'). The classes are 0, 1." in loaded.describe()


def test_positions_do_not_count_empty_margins():
    content = text({"x": "", "a": A, "bit": BIT, "z": ""}, header=False)
    assert_holds(read(saved(content), -1), [A], BIT)
    assert_holds(read(saved(content), 1), [A], BIT)


@pytest.mark.parametrize("name", ["class_id", "Label ID", "ClassId"])
def test_a_known_name_wins_over_the_first_column(name):
    assert_holds(read(saved({"bit": BIT, name: ORDER % 3 + 1, "b": B})), [BIT, B], ORDER % 3 + 1)


def test_the_header_that_numpy_writes_can_name_the_labels():
    np.savetxt("t.csv", np.stack([BIT, A, ORDER], 1), "%g", ",", header="label,a,b")
    assert_holds(read(Path("t.csv")), [A, ORDER], BIT)


@pytest.mark.parametrize("regression", [False, True])
def test_a_second_known_name_is_warned_of(regression):
    with pytest.warns(UserWarning, match="taken from column 2.*label='class'.*label='target'"):
        read(saved({"target": BIT, "class": ORDER % 3, "a": A}), regression=regression)


@pytest.mark.parametrize("title", ["label", "code"])
def test_many_classes_may_look_like_numbers_with_units(title):
    codes = [f"{i}{letter}" for i in range(12) for letter in "ab"]
    loaded = read(saved({title: codes * 5, "a": np.resize(A, 120)}))
    assert loaded.class_names == tuple(sorted(codes))


def test_a_first_column_of_times_is_taken_with_a_warning():
    slots = np.where(BIT, "08:00", "12:00")
    with pytest.warns(UserWarning, match="taken from column 1 .'slot'., but another"):
        assert_holds(read(saved({"slot": slots, "a": A})), [A], slots)


@pytest.mark.parametrize(("header", "rival"), [(True, "label='sick'"), (False, "label=-1")])
def test_the_first_column_is_taken_with_a_warning_if_another_could_be_meant(header, rival):
    file = saved(text({"children": ORDER % 4, "a": A, "sick": BIT}, header=header))
    with pytest.warns(UserWarning, match=f"taken from column 1.*option label.*{rival} .2 values"):
        assert_holds(read(file), [A, BIT], ORDER % 4)


@pytest.mark.parametrize(
    ("title", "values", "label", "names"),
    [
        ("label", [1, 2, 3], None, "0 1 2 3"),
        ("first", [1, 2, 3], None, "0 1 2 3"),
        ("label", [1, 2, 3], "label", "1 2 3"),
        ("class_id", [1, 2, 3], None, "1 2 3"),
        ("label", [1, 3], None, "1 3"),
        ("label", [4, 2], None, "2 4"),
        ("label", ["+1", "-1"], None, "-1 +1"),
        ("first", [1, -1], None, "-1 1"),
        ("label", ["100", "020", "003"], None, "003 020 100"),
        ("label", [0.5, 1.5], None, "0.5 1.5"),
        ("label", [True, False], None, "False True"),
        ("label", ["-", "+"], None, "+ -"),
        ("label", ["5 mg", "10 mg"], None, "10_mg 5_mg"),
        ("label", ["None", "Mild"], None, "Mild None"),
        ("label", ["1", "2", "3+"], 0, "1 2 3+"),
        ("label", ["poor", "average", "total"], None, "average poor total"),
        ("label", [10**9 + 1, 10**9 + 2], None, "1000000001 1000000002"),
    ],
)
def test_any_distinct_values_are_classes_with_their_names(title, values, label, names):
    loaded = read(saved({title: np.resize(values, N), "a": A}), label)
    expected = tuple(name.replace("_", " ") for name in names.split())
    assert (loaded.class_names, loaded.num_classes) == (expected, len(expected))
    assert_holds(loaded, [A], np.resize(values, N))


def test_arrays_have_such_classes_too_but_no_column_to_choose():
    np.savez("d.npz", x=A[:, None], y=2 * BIT - 1)
    assert_holds(read(Path("d.npz")), [A], 2 * BIT - 1)
    for path in ("d.npz", "."):
        with pytest.raises(data.DataError, match="it is no table, so it has no column 0"):
            read(Path(path), 0)


@pytest.mark.parametrize("gap", ["", "NA", "?", "nan", "N/a", "-", "#DIV/0!"])
def test_a_missing_number_becomes_the_mean_of_the_training_part(gap):
    gaps = np.isin(range(N), [TRAIN[0], TEST[0], N - 1])
    loaded = read(saved(PETS | {"a": np.where(gaps, gap, A.astype(str))}))
    expected = np.where(gaps, A[TRAIN][~gaps[TRAIN]].mean(), A)
    np.testing.assert_allclose(in_file_order(loaded, "inputs")[:, 0], expected, rtol=1e-6)
    assert "filled with the training mean: 3 in column 1 ('a')." in loaded.describe()


def test_categories_come_from_the_training_part():
    colour = np.where(BIT, "blue", "red").astype(object)
    colour[TRAIN[0]], colour[TEST[0]], colour[TEST[1]] = "", "?", "green"
    loaded = read(saved({"colour": colour, "age": ORDER, "label": KIND}))
    assert_holds(loaded, [colour == "blue", np.isin(colour, ["red", "", "?"]), ORDER], KIND)
    assert loaded.mean == pytest.approx(loaded.train.inputs.mean(0))
    assert "One-hot encoded: 2 categories in column 1 ('colour')." in loaded.describe()
    assert "most common training category: 2 in column 1" in loaded.describe()


@pytest.mark.parametrize("header", [True, False])
def test_a_table_may_be_all_text(header):
    content = text({"cap": np.where(BIT, "x", "f"), "kind": KIND}, header=header)
    assert_holds(read(saved(content), -1), [1 - BIT, BIT], KIND)


def test_a_header_of_wavelengths_is_known_by_the_label_or_warned_of():
    spectra = np.random.default_rng(0).random((9, N)).round(3)
    file = saved({"kind": KIND} | {400.5 + i**1.5: each for i, each in enumerate(spectra)})
    assert_holds(read(file, "kind"), spectra, KIND)
    with pytest.warns(UserWarning, match="t.csv:1: these classes have one sample each.*: kind"):
        read(file)


def test_only_the_most_common_of_many_categories_get_inputs():
    towns = [f"town {i}" for i in range(150) for _ in range(9 if i < 100 else 2)]
    with pytest.warns(UserWarning, match=r"has 1\d\d categories. Only the 100 most common"):
        loaded = read(saved({"town": towns, "label": np.resize(BIT, len(towns))}))
    assert loaded.input_shape == (100,)
    assert loaded.train.inputs.sum() + loaded.test.inputs.sum() == 900


DOUBTS = {
    "t.csv:4: column 1 .* '4\\+' among its numbers": {"doors": np.resize([2, 3, "4+"], N)},
    "has both 'male' and 'Male'": {"sex": changed(np.where(BIT, "male", "female"), 0, "Male")},
    'column 2 .* may hold identifiers. To leave it out, name it "id"': {"a": A, "n": range(N)},
    "column 1 .* may hold identifiers": {"a": 842_000 + 7 * ORDER},
    "39 different labels occur only once": {"label": changed(NAMES, 0, NAMES[1])},
    "t.csv:7: these classes have one sample each.*: dgo": {"label": changed(KIND, 5, "dgo")},
    "t.csv:3: the label 'cat # unsure' .* may end in a comment": {
        "label": np.resize(["cat", "cat # unsure", "dog"], N)
    },
    "'red #dark' as a category .* may end in a comment": {"c": np.where(BIT, "red #dark", "red")},
    "filled in: 10 in column 1 .'region'": {"region": np.resize(["NA", "EU", "EU", "AS"], N)},
    "filled in: 10 in column 1 .'garages'": {"garages": np.resize(["None", 1, 2, 1], N)},
    "t.csv:2: the label 255 is out of range": {"label": [255] * 2 + [0, 1] * 19},
}


@pytest.mark.parametrize("warning", DOUBTS)
def test_a_doubtful_reading_is_warned_of(warning):
    columns = DOUBTS[warning] | {"z": A, "label": DOUBTS[warning].get("label", KIND)}
    with pytest.warns(UserWarning, match=warning):
        read(saved(columns), "label")


def test_between_semicolons_a_point_may_group_thousands():
    grouped = {"a": [f"{x:,}".replace(",", ".") for x in ORDER * 100], "kind": KIND}
    with pytest.raises(data.DataError, match="a mark may group thousands"):
        read(saved(text(grouped | {"b": "0,5"}, sep=";")), "kind")
    with pytest.warns(UserWarning, match="a mark may group thousands"):
        read(saved(text(grouped, sep=";")))


def test_text_that_is_not_utf8_stays_distinct():
    content = text({"a": A, "kind": np.where(BIT, "thé", "thè")}).encode("cp1252")
    assert_holds(read(saved(content)), [A], np.where(BIT, r"th\xe9", r"th\xe8"))


@pytest.mark.parametrize("columns", [(BIT, ORDER, ORDER[::-1] + 1), (BIT, A)])
def test_a_first_line_that_counts_the_columns_is_warned_of(columns):
    with pytest.warns(UserWarning, match="t.csv:1: it was read as a sample, but may be a header"):
        read(saved(dict(enumerate(columns))), 0)


def test_only_alike_columns_are_an_image():
    values = np.random.default_rng(0).integers(0, 99, (64, N)) + 2
    titles = [f"{side}_{i}" for side in ("left", "right") for i in range(32)]
    loaded = read(saved(dict(zip(titles, values, strict=True)) | {"label": BIT}))
    assert_holds(loaded, values, BIT)
    assert loaded.mean.shape == (64,)
    pixels = {f"p{i // 8}x{i % 8}": each for i, each in enumerate(values)}
    assert read(saved(pixels | {"label": BIT})).input_shape == (1, 8, 8)


@pytest.mark.parametrize("late", [7, 256, -0.5, " 7 "])
def test_a_late_chunk_may_need_a_wider_type(late, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_VALUES", 100)
    values = changed(ORDER, N - 2, late)
    loaded = read(saved({"kind": KIND, "a": values, "b": ORDER}))
    assert_holds(loaded, [np.array(values, float), ORDER], KIND)


def test_regression_keeps_the_targets_units():
    loaded = data.load(saved(PETS), "B", regression=True)
    targets = loaded[0].tensors[1].numpy()
    np.testing.assert_array_equal(targets, B[TRAIN, None].astype("f"), strict=True)
    assert loaded.class_names == ()
    assert "with 1 to predict for each. The targets are in column 2" in loaded.description


def test_idx_labels_are_numbers_for_regression():
    saved(b"\0\0\x08\x02" + np.array([N, 1], ">u4").tobytes() + bytes(range(N)), "d/images-idx2")
    saved(b"\0\0\x08\x01" + np.array([N], ">u4").tobytes() + bytes(range(N)), "d/labels-idx1")
    labels = read(Path("d"), regression=True).test.labels
    np.testing.assert_array_equal(labels, TEST[:, None].astype("f"), strict=True)


def test_arrays_may_have_several_targets():
    np.savez("d.npz", x=A[:, None], y=(targets := np.stack([BIT, 1 - BIT], 1)))
    loaded = read(Path("d.npz"), regression=True)
    np.testing.assert_array_equal(loaded.test.labels, targets[TEST].astype("f"), strict=True)
    assert loaded.num_classes == 2


def test_what_load_returns_is_a_pair_with_names():
    train, test = loaded = pickle.loads(pickle.dumps(data.load(saved(PETS))))
    assert (type(train), len(test)) == (data.TensorDataset, 8)
    assert loaded.class_names == ("cat", "dog", "eel")


def test_a_frame_is_read_like_its_file():
    columns = {"on": BIT == 1, "a": pd.array(changed(ORDER, 3, None)), "b": B, "label": KIND}
    frame = pd.DataFrame(columns | {"mixed": changed(list(A), 5, "?")})
    before, file = frame.copy(), saved(text(frame))
    np.testing.assert_equal(*(astuple(x)[:2] for x in (read_frames([frame], "df"), read(file))))
    pd.testing.assert_frame_equal(frame, before)
    with pytest.raises(data.DataError, match=r"^df, row 6: column 3 \('b'\) holds 'x'"):
        read_frames([frame.assign(b=changed(B, 6, "x"))], "df")


@pytest.mark.parametrize(("suffix", "write"), [("csv", text), ("parquet", parquet)])
def test_a_test_file_is_encoded_as_the_training_file_is(suffix, write):
    train = {"id": ORDER, "a": A, "colour": np.where(BIT, "blue", "red"), "kind": KIND}
    saved(write(train), f"d/train.{suffix}")
    saved(
        write({"Kind": ["eel", "cat"], "a": [None, 2], "colour": ["red", "tan"]}),
        f"d/test.{suffix}",
    )
    loaded = read(Path("d"), "kind")
    np.testing.assert_allclose(loaded.test.inputs, [[A.mean(), 0, 1], [2, 0, 0]], rtol=1e-5)
    assert loaded.test.labels.tolist() == [2, 0]


BROKEN = PETS | {"note": changed(["one"] * N, 1, "two\n\nlines")}
FAULTS = {
    r"t.csv:38: column 1 \('a'\) holds '4O', not a number": (PETS | {"a": changed(A, 36, "4O")},),
    "t.csv:9: column 2 .* holds 'l', not a": (BROKEN | {"b": changed(BIT, 5, "l")}, "kind"),
    "t.csv:2: column 1 .* holds '5 g'": (PETS | {"a": ["5 g"] + [f"{x} kg" for x in A[1:]]},),
    "t.csv:2: column 1 .* holds '<5'": (PETS | {"a": ["<5"] * 25 + [*A[25:]]},),
    "t.csv:1: column 2 holds '4O'": (text({"k": KIND, "a": changed(A, 0, "4O")}, header=False),),
    "t.csv:42: a quote is not closed": (with_row(1, 2, '"cat') + "3,4,dog\n",),
    "t.csv:44: it has 4 values.*A comment needs a line": (
        "# Pets\n\n" + with_row(1, 2, "cat # unsure, ask Ann"),
    ),
    "t.csv:42: it has 2 values.*truncated": (text({"label": COLOURS, "a": A, "b": B}) + "#f00,1",),
    "t.csv: it has no samples, only 2 rows with a comment.*quotes": ("y,a\n# 1,2\n# 2,3",),
    "t.csv: it has no samples, only 1 row with a comment": ("#nothing",),
    "t.csv:42: it has 2 values, not 3": (with_row(1, 2),),
    "t.csv:42: it has 4 values, not 3": (with_row(1, "2,5", "cat"),),
    "t.csv:3: a value is infinite": (PETS | {"b": changed(B, 1, "1e300")},),
    "t.csv:4: a value is NaN": ({"pixel1": changed(A, 2, "?"), "pixel2": B, "label": BIT},),
    "t.csv: no column is named .*: label='bit' .2 values.": ({"a": A, "bit": BIT},),
    "t.csv: no column is named .*label='k'.*label='kind'": ({"k": KIND[ORDER]} | PETS, None),
    "t.csv: no column is named as the target.*label='b'": (PETS, None, True),
    "t.csv: it has no columns named 'c': its columns are 'a', 'b', 'kind'": (PETS, "c"),
    "t.csv: it has no columns named 'c': it has no header": (text(PETS, header=False), "c"),
    "t.csv: label 3 is out of range": (PETS, 3),
    "t.csv:2: the label .* is not a whole number.*task: regression": (PETS, "a"),
    "t.csv: it seems to have no labels.*task: regression": (PETS | {"a": A // 200 * 1000 + BIT}, 0),
    "t.csv:2: column 3 .* holds 'cat', not a number.*option label": (PETS, "kind", True),
    "t.csv:3: in 1,041 and .*, a mark may group": (PETS | {"a": changed(ORDER, 1, "1,041")},),
    "t.csv:3: its target is NaN or infinite": (PETS | {"a": changed(A, 1, "inf")}, 0, True),
    "t.csv: it has no samples, only rows without a label": (PETS | {"label": ""},),
    "t.csv: it has no features": ({"id": ORDER, "label": BIT},),
    "t.csv: its column 'a' holds ndarray objects": (parquet({"a": [[1], [2]], "y": [0, 1]}),),
    "t.csv: it is truncated or damaged": (parquet(PETS)[:-9],),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_place(message):
    content, label, regression = (*FAULTS[message], None, None)[:3]
    with pytest.raises(data.DataError, match=f"^{message}"):
        read(saved(content), label, regression=bool(regression))


CELLS = ["", "1", "2", "0.5", "1,5", "NA", "a", "b", "Total", '"', '"x', "inf", "label", "id", "$"]
CELLS += ["#", "#a", "# b"]


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 4), st.sampled_from(",;"), st.sampled_from([None, 0, -1]), st.data())
def test_any_table_gives_finite_samples_or_a_data_error(width, delimiter, label, draws):
    row = st.lists(st.sampled_from(CELLS), min_size=width, max_size=width).map(delimiter.join)
    file = saved("\n".join(draws.draw(st.lists(row, max_size=7))))
    warnings.simplefilter("ignore", UserWarning)
    try:
        loaded = read(file, label, regression=draws.draw(st.booleans()))
    except data.DataError as error:
        assert "\n" not in str(error)  # noqa: PT017
    else:
        assert np.isfinite(loaded.standardise(loaded.train.inputs)).all()


@pytest.mark.slow
def test_pandas_and_pyarrow_are_loaded_only_to_read_a_table():
    code = "import sys, impl.data.reading; print({'pandas', 'pyarrow'} & set(sys.modules))"
    root = Path(data.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"
