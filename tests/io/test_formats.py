"""Baskets, sequences, workbooks, JSON, ARFF and Parquet."""

import gzip
import io
import zipfile
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

BASKETS = [(1, "whole milk"), (1, "NA"), (2, "007"), (3, "salt, coarse"), (3, '12" pan')]


@pytest.mark.parametrize(
    "text",
    [
        'whole milk,NA\n007\n"salt, coarse","12"" pan"\n',
        '\ufeffwhole milk , NA,,\r\n\r\n007,,,\n,,,\n "salt, coarse" , 12" pan',
        'whole milk;NA\n007\nsalt, coarse;12" pan\n',
        'whole milk\tNA\n007\nsalt, coarse\t12" pan\n',
        'sep=;\nwhole milk;NA\n007\nsalt, coarse;12" pan\n',
        'Item 1,Item 2\nwhole milk,NA\n007,\n"salt, coarse",12" pan\n',
    ],
)
def test_baskets(load, text):
    assert load(text, layout="baskets") == BASKETS
    assert list(load.types) == ["basket", "item"]


def test_baskets_of_numbers(load):
    compressed = gzip.compress(b"# made up\n1 2  3 \n\n10\t2\n")
    assert load(compressed, name="f.dat.gz", layout="baskets") == [(1, 1), (1, 2), (1, 3), (2, 10), (2, 2)]
    assert load("1 2\n3\n", name="f.txt", layout="baskets") == [(1, 1), (1, 2), (2, 3)]
    assert load("7,07\n", layout="baskets") == [(1, "7"), (1, "07")]
    assert load("1,?\n", "(cart, code text) with missing '?'", layout="baskets") == [(1, "1")]
    assert load("whole milk\nbread\n", layout="baskets") == [(1, "whole milk"), (2, "bread")]


def test_bad_baskets(load):
    assert "line 3 of" in load.get_error('a,b\n\n"c,d\n', layout="baskets")
    assert "no items" in load.get_error("\n", layout="baskets")
    assert "`load sequences`" in load.get_error("1 -1 -2\n", layout="baskets")


def test_sequences(load):
    text = "@CONVERTED_FROM_TEXT\r\n10 20 -1  30 -1 -2 \r\n\r\n5\t-1 6 -2\r\n<0> 1 -1 <7> 2 3 -1 -2"
    assert load(text, name="f.txt", layout="sequences") == [
        *[(1, 1, 10), (1, 1, 20), (1, 2, 30)],
        *[(2, 1, 5), (2, 2, 6)],
        *[(3, 0, 1), (3, 7, 2), (3, 7, 3)],
    ]
    assert list(load.types) == ["sequence", "position", "item"]
    assert load("home -1 t-1 -1 -2\n", layout="sequences") == [(1, 1, "home"), (1, 2, "t-1")]
    assert "`load sequences`" in load.get_error("1 -1 -2\n2 -1 -2\n", name="f.txt")
    for line in ("1 -1 2 -1", "1 -1 -2 3 -1 -2", "1 2 3"):
        assert "line 2 of" in load.get_error(f"1 -1 -2\n{line}\n", layout="sequences")


def build_workbook(edit=None, **sheets):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd", "strings_to_formulas": False}) as book:
        for name, records in sheets.items():
            sheet = book.add_worksheet(name)
            for number, record in enumerate(records):
                sheet.write_row(number, 0, record)
        if edit:
            edit(sheet)
    return file.getvalue()


def test_workbook(load):
    records = [
        ["Orders"],
        [],
        [None, "code", "n", "price", "at", "paid", "typed"],
        [None, "007", 1, 1.234, date(2024, 1, 31), True, "2,5"],
        [],
        [None, 12, "2", "n/a", datetime(2024, 2, 1, 8, 30), False, "3"],
        [None, "Total", 3],
        [],
        [None, "Source: the till"],
    ]
    assert load(build_workbook(Notes=[["Read me"]], Orders=records), name="f.xlsx") == [
        ("007", 1, 1.234, datetime(2024, 1, 31), True, 2.5),
        ("12", 2, None, datetime(2024, 2, 1, 8, 30), False, 3),
    ]
    for note in ("the sheet 'Orders'", "above the table", "below the table", "`Total`"):
        assert note in load.notes


def test_sheets(load):
    book = build_workbook(A=[["x", "y"], [1, 2]], Returns=[["z"], ["'=1"]])
    assert load(book, "with sheet 'returns'", name="f.xlsx") == [("'=1",)]
    assert load(book, "with sheet 2", name="f.xlsx") == [("'=1",)]
    assert "`Returns`?" in load.get_error(book, "with sheet 'Return'", name="f.xlsx")
    assert "not a workbook" in load.get_error("a,b\n", name="f.xlsx")
    assert "is empty" in load.get_error(build_workbook(A=[]), name="f.xlsx")


def test_merged_labels_and_errors(load):
    def edit_sheet(sheet):
        sheet.merge_range(1, 0, 2, 0, "North")
        sheet.write_formula(2, 1, "=1/0", None, "#DIV/0!")

    assert load(build_workbook(edit_sheet, A=[["region", "n"], [None, 1]]), name="f.xlsx") == [
        ("North", 1),
        ("North", None),
    ]
    assert "#DIV/0!" in load.notes


def test_open_document(load):
    cells = [
        '<table:table-cell office:value-type="string"><text:p>n</text:p></table:table-cell>',
        '<table:table-cell office:value-type="float" office:value="2.5"/>',
    ]
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="A">'
            + "".join(f"<table:table-row>{cell}</table:table-row>" for cell in cells)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert load(file.getvalue(), name="f.ods") == [(2.5,)]


FIRST, SECOND = '{"id": "007", "n": 1, "day": "2024-01-31"}', '{"day": null, "n": 2.5, "id": "8"}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.json", f"[{FIRST},\n{SECOND}]"),
        ("f.json", f"\ufeff\r\n[{FIRST},\r\n{SECOND}]"),
        ("f.json", f"{FIRST}\n{SECOND}\n"),
        ("f.jsonl", f"{FIRST}\r\n \r\n{SECOND}"),
        ("f.json", f'{{"count": 2,\n"data": [{FIRST}, {SECOND}]}}'),
        ("f.json", '{"id": ["007", "8"], "n": [1, 2.5], "day": ["2024-01-31", null]}'),
        ("f.json", '{"id": {"0": "007", "1": "8"}, "n": {"0": 1, "1": 2.5}, "day": {"0": "2024-01-31"}}'),
    ],
)
def test_json(load, name, text):
    assert load(text, name=name) == [("007", 1, date(2024, 1, 31)), ("8", 2.5, None)]


def test_json_values(load):
    text = """[{"a": {"b/c": 1}, "items": ["x, y"], "n": 1, "text": " 5", "big": 12345678901234567890123, "A": true},
               {"items": [], "n": "NA", "text": "", "late": [[1], [2]]}]"""
    assert load(text, name="f.json") == [
        (1, ["x, y"], 1, "5", "12345678901234567890123", True, None),
        (None, [], None, None, None, None, [[1], [2]]),
    ]
    assert next(iter(load.types)) == "a_b/c"
    assert "date_format" in load.get_error('[{"d": "01-02-2024"}]', name="f.json")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("f.json", '[{"a": 1},\n{"a": }]', "line 2 of"),
        ("f.json", '[{"a": 1},\n{"a": 2}', "line 2 of"),
        ("f.jsonl", '{"a": 1}\n\n{"a":\n', "line 3 of"),
        ("f.json", '[{"a": 1}, 3]', "must be an object"),
        ("f.json", '[{"a": 1, "a": 2}]', "duplicate key"),
        ("f.json", '{"a": [{"x": 1}], "b": [{"y": 2}]}', "with sheet 'a'"),
        ("f.json", "[]", "no rows"),
    ],
)
def test_bad_json(load, name, text, message):
    assert message in load.get_error(text, name=name)


ARFF = """% a comment
@RELATION\t'the shop'
@attribute 'unit price'\tINTEGER % in euros
@attribute n real
@attribute windy{TRUE, FALSE}
@attribute code {007,'a, b',NA}
@attribute day date "dd/MM/yyyy"
@data
2.5, 1, TRUE, 007, 01/02/2024
% another
?,2,FALSE,'a, b',?
{1 3, 3 NA, 4 03/04/2024}
"""


def test_arff(load):
    assert load(ARFF.replace("\n", "\r\n"), name="f.arff") == [
        (2.5, 1, "TRUE", "007", date(2024, 2, 1)),
        (None, 2, "FALSE", "a, b", None),
        (0, 3, "TRUE", "NA", date(2024, 4, 3)),
    ]
    assert list(load.types.items())[:2] == [("unit price", "DOUBLE"), ("n", "BIGINT")]
    for line in ("1,2,TRUE,007", "1,2,MAYBE,007,?", "x,2,TRUE,007,?"):
        assert "line 13 of" in load.get_error(ARFF + line, name="f.arff")


def test_parquet(load):
    file = io.BytesIO()
    pq.write_table(pa.table({"code": ["007", " NA"], "n": [1.0, 2.5], "items": [["a"], []]}), file)
    assert load(file.getvalue(), name="k=1/g[1].parquet") == [("007", 1, ["a"]), (" NA", 2.5, [])]
    assert load(file.getvalue(), "(n text)", name="f.parquet")[1][1] == "2.5"
    assert "row 2 has `2.5`" in load.get_error(file.getvalue(), "(n integer)", name="f.parquet")
    assert "not Parquet" in load.get_error("a,b\n", name="f.parquet")


@pytest.mark.parametrize("rows", ["1,x\n0,'y %z'", "1\tx\n0  'y %z'", "1,x % note\n0 , 'y %z'\t% it's"])
def test_arff_loads_as_the_same_table_in_csv(load, rows):
    expected, types = load("milk,k\n1,x\n0,y %z\n"), load.types
    header = "@relation r\n@attribute milk {0,1}\n@attribute k {x 'y %z'}\n@data\n"
    assert load(header + rows, name="f.arff") == expected
    assert load.types == types


def test_json_text_is_normalized_as_in_csv(load):
    text = '[{"city ": " Ko\\u0308ln", "items": ["tea ", "cafe\\u0301"]}, {"city ": "Köln", "items": []}]'
    assert load(text, name="f.json") == [("Köln", ["tea", "café"]), ("Köln", [])]
    assert "normalized whitespace and Unicode: city" in load.notes


@pytest.mark.parametrize(
    "text", ["0,1,2,3\ntea,milk,,\njam,,,\n", "1;2\ntea;milk\njam\n", ",0,1\n0,tea,milk\n1,jam,\n"]
)
def test_column_numbers_above_baskets_are_a_header(load, text):
    assert load(text, layout="baskets") == [(1, "tea"), (1, "milk"), (2, "jam")]
    assert "skipped the header" in load.notes


def test_consecutive_numbers_among_numeric_baskets_are_items(load):
    assert load("0,1\n2\n", layout="baskets") == [(1, 0), (1, 1), (2, 2)]
