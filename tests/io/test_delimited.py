"""Files as people save them give the table that the clean file does."""

import gzip
from datetime import date

import pytest

import dmql
from tests.support import capture_error, join_notes, to_rows

CLEAN = 'id,name,price,day\n1,"Lee, Zoë",2.5,2024-01-31\n2,#2 pencil,3,2024-02-01\n3,"12"" pan",,2024-02-02\n'
TABLE = [
    (1, "Lee, Zoë", 2.5, date(2024, 1, 31)),
    (2, "#2 pencil", 3, date(2024, 2, 1)),
    (3, '12" pan', None, date(2024, 2, 2)),
]
LINES = CLEAN.splitlines()


def replace_delimiter(delimiter):
    return CLEAN.replace(", ", "\0").replace(",", delimiter).replace("\0", ", ")


def insert_line(line, index):
    return "\n".join([*LINES[:index], line, *LINES[index:]]) + "\n"


VARIANTS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "end-of-file mark": CLEAN + "\x1a",
    "semicolons": replace_delimiter(";"),
    "semicolons and commas": replace_delimiter(";").replace("2.5", "2,5"),
    "tabs": replace_delimiter("\t"),
    "bars": replace_delimiter("|"),
    "declared": "sep=;\n" + replace_delimiter(";"),
    "declared after a mark": "\ufeffsep=;\r\n" + replace_delimiter(";").replace("\n", "\r\n"),
    "a space after commas": replace_delimiter(", "),
    "aligned": replace_delimiter("   ,   "),
    "blank lines": "\n\n" + insert_line("", 2) + "\n\n",
    "a line of spaces": insert_line("   ", 2),
    "empty rows": insert_line(",,,", 2) + " , ,,\n,,,\n",
    "a code fence": f"```csv\n{CLEAN}```\n",
    "a comment": insert_line("# checked", 2),
    "a title": insert_line("Sales report", 0),
    "a title with commas": insert_line("Sales, by day\n", 0),
    "a padded title": insert_line("Sales report,,,\n,,,", 0),
    "a title with a quote": insert_line('Sales of 12" pans', 0),
    "export details": insert_line("Exported:,2024-03-01\nBy:,Kim\nRows:,3", 0),
    "group names": insert_line("Who,,What,", 0),
    "units": insert_line(",,(EUR),", 1),
    "units and a dash": insert_line("-,,$,", 1),
    "a repeated header": insert_line("\ufeff" + LINES[0], 2),
    "far down": "\n" * 500 + CLEAN,
    "totals": CLEAN + "Total,,5.5,\n",
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "an empty first column": "".join(f",{line}\n" for line in LINES),
    "a comma after the header": CLEAN.replace("\n", ",\n", 1),
    "a comma after each row": LINES[0] + "\n" + "".join(f"{line},\n" for line in LINES[1:]),
    "padded names": CLEAN.replace("id,name", " id ,name "),
    "bare inches": CLEAN.replace('"12"" pan"', '12" pan'),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variants_load_as_the_clean_file(load, text):
    assert load(text) == TABLE
    assert load.types == {"id": "BIGINT", "name": "VARCHAR", "price": "DOUBLE", "day": "DATE"}


@pytest.mark.parametrize("name", ["g[1].csv", "year=2020/f.csv", "it's *.CSV", "данные.txt", "plain"])
def test_any_path(load, name):
    load.save_file("other\n1\n", "g1.csv")
    assert load(CLEAN, name=name) == TABLE


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (VARIANTS["a title"], "1 row above the table, from `Sales report`"),
        (VARIANTS["empty rows"], "3 empty rows"),
        (VARIANTS["totals"], "the sum of other rows: `Total`"),
        (VARIANTS["a comment"], "1 comment line"),
        (VARIANTS["an empty last column"], "1 empty column"),
        (VARIANTS["a space after commas"], "trimmed"),
    ],
)
def test_skipped_rows_and_columns_are_noted(load, text, note):
    load(text)
    assert note in load.notes


def test_data_rows_resembling_comments_or_totals_are_kept(load):
    assert load("tag,n\n#1,5\n#2,6\n") == [("#1", 5), ("#2", 6)]
    assert load("tag\n#1\n  \n#2\n") == [("#1",), ("#2",)]
    assert load("firm,n\nShell,5\nTotal,6\n")[-1] == ("Total", 6)
    assert load("a,b\nc,d\na,b\n") == [("c", "d"), ("a", "b")]
    assert load(",a,b\nx,y,z\n") == [("x", "y", "z")]
    assert load("a,b,\nx,y,z\n") == [("x", "y", "z")]
    assert load('a,b\n1,"x\n# y\n  \nz"\n  \n') == [(1, "x\n# y\n  \nz")]
    assert load('x\n1\n""\n2\n') == [(1,), (None,), (2,)]


def test_encodings(load):
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        assert "`encoding`" in load.get_error(CLEAN.encode(encoding))
        assert load(CLEAN.encode(encoding), f"with encoding '{encoding}'") == TABLE
    assert "`encoding`" in load.get_error(b"a,b\n" + b"1,x\n" * 50_000 + b"2,\xe9\n")
    assert load(CLEAN.encode("utf-8-sig"), "with encoding 'utf-8-sig'") == TABLE
    assert "no encoding" in load.get_error(CLEAN, "with encoding 'hex'")


def test_gzip(load):
    compressed = gzip.compress(CLEAN.encode())
    assert load(compressed, name="f.csv.gz") == TABLE
    assert "truncated" in load.get_error(compressed[:-9], name="f.csv.gz")


@pytest.mark.parametrize("row", ["1,2,3", "1,2,,4", "1"])
@pytest.mark.parametrize("before", [1, 5_000])
def test_ragged_row_error_has_its_line_number(load, row, before):
    message = load.get_error('Title\na,b\n"x\ny",2\n\n' + "1,2\n" * before + f"{row}\n1,2\n")
    assert f"line {before + 6} of" in message
    assert f"`{row}`" in message


def test_short_rows(load):
    assert load('a,b,c\n1,"x\ny",3\n4,z\n', "with short_rows") == [(1, "x\ny", 3), (4, "z", None)]


def test_quotes(load):
    assert "line 3 of" in load.get_error('a,b\n1,x\n2,"open\n3,y\n')
    assert "line 2 of" in load.get_error('a,b\n1,"12" pan"\n2,y\n')
    assert load('a,b\n1,"12\\" pan"\n', "with escape '\\'") == [(1, '12" pan')]
    assert load('a\tb\n1\t"Big" shop\n', "with quote ''") == [(1, '"Big" shop')]
    assert load("a,b\n1,'x, y'\n", "with quote ''''") == [(1, "x, y")]


def test_spaces_as_the_delimiter(load):
    text = ' 18.0   8  "ford  torino"\n 15.5  4\t"amc"  \n'
    assert "delimiter ' '" in load.get_error(text, name="cars.data")
    assert load(text, "with delimiter ' '", name="cars.data") == [(18, 8, "ford  torino"), (15.5, 4, "amc")]


def test_one_column_with_other_punctuation(load):
    assert load("tags\na;b\nc\nd\n") == [("a;b",), ("c",), ("d",)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("milk,bread\nmilk\nbread,jam,tea\n", "f.csv"),
        ("milk,bread,jam\nmilk\nbread,jam\n", "f.csv"),
        ("milk\nbread,jam\nmilk,tea,jam\n", "f.csv"),
        ("milk,bread,jam\nmilk,,\nbread,jam,\n", "f.csv"),
        ("1 2 3\n1 2 4\n", "f.dat"),
    ],
)
def test_baskets_are_not_a_table(load, text, name):
    assert "`load baskets`" in load.get_error(text, name=name)


def test_names(load):
    load('a,A,,a_2,"two\nlines",rowid\n1,2,3,4,5,6\n')
    assert list(load.types) == ["a", "A_3", "column3", "a_2", "two lines", "rowid"]
    assert "A_3, column3" in load.notes


def test_headers(load):
    assert load("a,b\nc,d\n", "with no_header") == [("a", "b"), ("c", "d")]
    assert list(load.types) == ["column1", "column2"]
    assert load("39,Private\n50,State\n") == [(39, "Private"), (50, "State")]
    assert "`with header`" in load.notes
    assert load("39,Private\n50,State\n", "with header") == [(50, "State")]
    for names in ("country,2019,2020", "country,2024-01-01,2024-02-01", "0,1,2"):
        assert load(f"{names}\nPeru,5,6\n") == [("Peru", 5, 6)]
    assert load("a,b\n") == []
    assert load("x,y\na,b\n1,2\n", "with skip 1") == [(1, 2)]


def test_column_lists(load):
    assert load("a,b\nc,d\n", "(x, y)") == [("a", "b"), ("c", "d")]
    assert load("|a remark\n1,2\n3,4\n", "(x, y)") == [(1, 2), (3, 4)]
    assert load("x,y\n1,2\n", "(x, y)") == [(1, 2)]
    assert load("a,b\n1,2\n", "(x text, y) with header") == [("1", 2)]
    assert list(load.types) == ["x", "y"]
    assert load("a,b\n1,2\n", "(b text, a) with header") == [(1, "2")]
    assert "has 3 names" in load.get_error("1,2\n", "(x, y, z)")
    assert "twice" in load.get_error("1,2\n", "(x, X)")


def test_like(load):
    first = load.save_file("code;price;day;n\n007;1,5;13/01/2024;1\n?;2;14/01/2024;2\n", "first.csv")
    load.db.execute("load :path as first with missing '?'", {"path": first})
    assert load("day;CODE;price;n\n01/02/2024;12;1.234;3\n01/03/2024;?;4;4\n", "like first") == [
        ("12", 1234, date(2024, 2, 1), 3),
        (None, 4, date(2024, 3, 1), 4),
    ]
    assert load.types == {"code": "VARCHAR", "price": "DOUBLE", "day": "DATE", "n": "BIGINT"}
    assert load("code,n\n1,2.6\n", "like first") == [("1", 2.6)]
    assert "lacks price, day" in load.notes
    assert "widened to DOUBLE" in load.notes
    assert "row 1 has `many`" in load.get_error("code,n\n1,many\n", "like first")
    assert "none of the columns" in load.get_error("p,q\n1,2\n", "like first")
    load.db.execute("create or replace table first (a text, b integer)")
    assert load("1,2\n3,4\n", "like first") == [("1", 2), ("3", 4)]
    assert "no table `nothing`" in load.get_error(CLEAN, "like nothing")


def test_load_notes_replacement_and_is_atomic(load):
    load(CLEAN)
    load(CLEAN)
    assert "replacing the existing" in load.notes
    load.get_error(CLEAN + "1,2,3,4,5\n")
    assert to_rows(load.db.execute("select * from t")) == TABLE
    assert not to_rows(load.db.execute("select * from duckdb_tables() where temporary"))


def test_inside_a_transaction(db, load):
    path = load.save_file(VARIANTS["mixed line ends"])
    assert to_rows(db.execute("begin; load :path as t; select * from t", {"path": path})) == TABLE
    assert "no table" in str(capture_error(db, "rollback; select * from t"))


def test_from_a_file(db, load, monkeypatch):
    monkeypatch.chdir(load.save_file(VARIANTS["a title"]).parent)
    result = db.execute("select * from 'f.csv'")
    assert to_rows(result) == TABLE
    assert "above the table" in join_notes(result)


def test_invalid_paths_and_options(load):
    load.save_file(CLEAN, "orders.csv")
    assert "orders.csv`?" in capture_error(load.db, "load :p as t", {"p": load.directory / "order.csv"}).hint
    assert "a directory" in capture_error(load.db, "load :p as t", {"p": load.directory}).message
    assert "is empty" in load.get_error("\n \n")
    assert "`connect`" in load.get_error("", name="shop.sqlite")
    assert "does not apply" in load.get_error(CLEAN, "with sheet 'x'")
    assert "one punctuation" in load.get_error(CLEAN, "with delimiter ';;'")
    assert "not both" in load.get_error(CLEAN, "with header no_header")
    assert "longer than" in load.get_error("a,b\n1," + "x" * 2_100_000 + "\n")


@pytest.mark.slow
def test_a_file_larger_than_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "{0},kind {1}," + "x" * 100 + "{0}\n"
    with open("big.csv", "w") as file:
        file.write("n,kind,remark\n")
        file.writelines(line.format(number, number % 3) for number in range(1_200_000))
    with dmql.connect(threads=1) as db:
        db.execute("set memory_limit = '120MB'; load 'big.csv' as big")
        assert (tmp_path / "big.csv").stat().st_size > 120e6
        actual = db.execute("characterize big in relevance to kind").to_arrow()
    assert actual["count"].to_pylist() == [400_000] * 3


def test_a_wide_file_is_typed_column_by_column(load):
    values = [number if number % 7 else f"x{number}" for number in range(510)]
    assert load(f"{','.join(f'c{value}' for value in values)}\n{','.join(map(str, values))}\n") == [tuple(values)]


def test_skip_bad_rows_names_each_line(load):
    text = "a,b\n" + "1,x\n" * 2_000 + "7\n" + '1,"x\ny"\n2,"open\n3,y,z\n' + "1,x\n" * 2_000
    assert "skip_bad_rows" in load.get_error(text)
    assert load(text, "with skip_bad_rows") == [(1, "x")] * 2_000 + [(1, "x\ny")] + [(1, "x")] * 2_000
    assert 'line 2002 (`7`), line 2005 (`2,"open`)' in load.notes
    assert "line 2006" in load.notes
    assert "most lines" in load.get_error("a,b\n1,2,3\n4,5,6\n", "with skip 0 header skip_bad_rows")


def test_apostrophes_as_quotes(load):
    assert load("k,x\na,'-1'\nb,'1'\n") == [("a", -1), ("b", 1)]
    assert load("'k','x'\n'a, b','it''s'\n") == [("a, b", "it's")]
    assert load("k,x\na,'Heroes'\nb,'tis\n") == [("a", "'Heroes'"), ("b", "'tis")]
    assert load("'-1','a b'\n'1'\n", layout="baskets") == [(1, "-1"), (1, "a b"), (2, "1")]


def test_a_first_row_whose_values_recur_is_data(load):
    assert load("t1,milk\nt1,tea\n") == [("t1", "milk"), ("t1", "tea")]
    assert "`with header`" in load.notes
    assert len(load("t1,milk\nt2,tea\nt3,milk\n")) == 3
    assert load("item,n\nitem,1\n") == [("item", 1)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("layout", ["", "baskets"])
def test_wide_encodings_with_no_byte_order_mark_are_rejected(load, encoding, layout):
    content = "a,b\nx,y\n".encode(encoding)
    assert "`encoding`" in load.get_error(content, layout=layout)
    assert load(content, f"with encoding '{encoding}'", layout=layout)[-1][-1] == "y"
