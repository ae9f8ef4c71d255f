"""JSON Lines, Parquet and ARFF."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import arff

import nearkin
from nearkin.io import delimited


@pytest.mark.parametrize("batch", [1, 10_000])
@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [{"size": {"w": 0.5, "h": {"cm": 2}}}, {"size": None, "n": 1}],
            {"size.w": [0.5, None], "size.h.cm": [2, None], "n": [None, 1]},
        ),
        ([{"id": True}, {"id": 2}], {"id": ["true", "2"]}),
        ([{"id": 10**45}, {"id": 2}], {"id": [str(10**45), "2"]}),
        ([{"id": 10**19}, {"id": 2}], {"id": [str(10**19), "2"]}),
        ([{"x": float("inf")}, {"x": 0.5}], {"x": [float("inf"), 0.5]}),
        ([{"a": {"b": 1}, "c": True}, {"a": {"b": "x"}, "c": 0.5}], {"a.b": ["1", "x"], "c": ["true", "0.5"]}),
        ([{"a": [1, "x"]}, {"a": []}], {"a": ['[1, "x"]', "[]"]}),
        ([{"a": [1, 2]}, {"a": [0.5, 1]}], {"a": [[1, 2], [0.5, 1]]}),
    ],
)
def test_json_records(values, monkeypatch, records, expected, batch):
    monkeypatch.setattr(delimited, "BATCH_BYTES", batch)
    columns = values("\n".join(map(json.dumps, records)), "a.jsonl")
    assert {name: [np.asarray(cell).tolist() for cell in cells] for name, cells in columns.items()} == expected


def test_unusual_parquet_columns_are_read(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"month": pd.PeriodIndex(["2021-02", None], freq="M")}))
    more = {"at": pa.array([0, None], pa.timestamp("us", "+05:30")), "doc": pa.array(['{"a": 1}', None], pa.json_())}
    for name, cells in {**more, "blobs": pa.array([[b"\xff"], []])}.items():
        table = table.append_column(name, cells)
    pq.write_table(table, tmp_path / "a.parquet")
    row = nearkin.read_table(tmp_path / "a.parquet").iloc[0]
    assert row.tolist() == [pd.Timestamp("2021-02-01"), pd.Timestamp(0, tz="UTC"), '{"a": 1}', '["ff"]']
    assert row["at"].utcoffset() == datetime.timedelta(hours=5.5)


def test_a_parquet_column_that_cannot_be_read_is_named(tmp_path):
    pq.write_table(pa.table({"wide": pa.array([Decimal("1.5")], pa.decimal256(50, 2))}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="column 'wide'"):
        nearkin.read_table(tmp_path / "a.parquet")


WEATHER = """% A comment, with 'one quote
@RELATION weather
@attribute outlook {sunny, 'light rain'}
@ATTRIBUTE 'wind speed' REAL
@attribute play {0,1}

@data
'sunny',1.234,0
% Another
'light rain',?,1
"""


def test_arff_reads_as_in_scipy(tmp_path):
    (tmp_path / "a.arff").write_text(WEATHER)
    frame, peer = nearkin.read_table(tmp_path / "a.arff"), arff.loadarff(tmp_path / "a.arff")[0]
    assert list(frame) == list(peer.dtype.names)
    assert frame["wind speed"].equals(pd.Series(peer["wind speed"]))
    for name in ("outlook", "play"):
        assert frame[name].dtype == "category"
        assert frame[name].tolist() == [cell.decode() for cell in peer[name]]


def test_arff_strings_dates_and_sparse_rows(tmp_path):
    attributes = ["n numeric", "c {a,b}", "s string", "d date 'dd/MM/yyyy'"]
    header = "@relation r\n" + "".join(f"@attribute {each}\n" for each in attributes) + "@data\n"
    (tmp_path / "a.arff").write_text(header + "{2 'it\\'s, 5%', 3 01/02/2024}\n2, b, \"007\", 02/02/2024 % last\n")
    assert nearkin.read_table(tmp_path / "a.arff").to_numpy().tolist() == [
        [0, "a", "it's, 5%", pd.Timestamp("2024-02-01")],
        [2, "b", "007", pd.Timestamp("2024-02-02")],
    ]


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [
        ("yy-MM-dd", "21-03-14"),
        ("yyyyddMM", "20211403"),
        ("dd-MMM-yy", "14-Mar-21"),
        ("yyyy-MM-dd'T'HH", "2021-03-14T00"),
    ],
)
def test_arff_dates_follow_their_declared_format(values, pattern, cell):
    header = f'@relation r / @attribute d date "{pattern}" / @data'
    assert values(f"{header} / {cell} / ?", "a.arff") == {"d": [datetime.datetime(2021, 3, 14), None]}
    with pytest.raises(ValueError, match=r"row 4, column 'd'.*declared format"):
        values(f"{header} / 14.3.2021", "a.arff")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WEATHER + "sunny,1", "row 11 has 2 values for 3"),
        (WEATHER + "{7 1}", "row 11 is not a sparse row"),
        (WEATHER + "sunny,1,0,{2}", "row 11 ends in a weight"),
        (WEATHER + "sunny,calm,0", "row 11, column 'wind speed': 'calm' is not a number"),
        (WEATHER.replace("REAL", "relational"), "row 4 is neither"),
        ("", "declares no @attribute"),
    ],
)
def test_faulty_arff_is_named_with_its_row(tmp_path, content, message):
    (tmp_path / "a.arff").write_text(content)
    with pytest.raises(ValueError, match=message):
        nearkin.read_table(tmp_path / "a.arff")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([True, 2], ["true", "2"]),
        ([1, 2, "a3"], ["1", "2", "a3"]),
        ([[1, 2], [3]], ["[1, 2]", "[3]"]),
    ],
)
def test_mixed_json_is_text_with_a_note(tmp_path, cells, expected):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"id": cell}) for cell in cells))
    with pytest.warns(nearkin.CellWarning, match="column 'id'"):
        assert nearkin.read_table(tmp_path / "a.jsonl")["id"].tolist() == expected


def test_one_word_among_many_json_numbers_is_an_error(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"x": x}) for x in [*range(12), "about 5"]))
    with pytest.raises(ValueError, match=r"row 13.*is not a number"):
        nearkin.read_table(tmp_path / "a.jsonl")


def test_records_become_columns_in_parquet_and_in_frames(tmp_path):
    table = pa.table({"size": [{"w": 0.5, "h": {"cm": 2}}], "n": [1]})
    pq.write_table(table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", table):
        assert nearkin.read_table(source).to_dict("list") == {"size.w": [0.5], "size.h.cm": [2], "n": [1]}


def test_text_is_a_value_where_the_format_has_a_null_of_its_own(values, tmp_path):
    regions = {"region": ["NA", "EMEA", "APAC", None, "null"]}
    pd.DataFrame(regions).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(regions).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (tmp_path / "a.parquet", tmp_path / "a.jsonl", pd.DataFrame(regions)):
        assert values(source) == regions
