"""Type inference from the text of a column."""

import math
from datetime import date, datetime

import pytest

import dmql

NUMBERS = [
    (["1", "-2", "0"], "BIGINT", [1, -2, 0]),
    (["17850.0", "3"], "BIGINT", [17850, 3]),
    (["9223372036854775807", "1"], "BIGINT", [2**63 - 1, 1]),
    (["1.50", ".5", "-0.25", "+3"], "DOUBLE", [1.5, 0.5, -0.25, 3]),
    (["1e-05", "1.5E3", "2E+02", "1e21"], "DOUBLE", [1e-5, 1500, 200, 1e21]),
    (["inf", "-Infinity", "2"], "DOUBLE", [math.inf, -math.inf, 2]),
    (["1,234.50", "7", "1,000,000"], "DOUBLE", [1234.5, 7, 1e6]),
    (["1,234", "12"], "BIGINT", [1234, 12]),
    (["12,34,567", "1,000"], "BIGINT", [1234567, 1000]),
    (["1.234,5", "2,25"], "DOUBLE", [1234.5, 2.25]),
    (["1\xa0234,5", "1\u202f000"], "DOUBLE", [1234.5, 1000]),
    (["1'234.5"], "DOUBLE", [1234.5]),
    (["$1,234.50", "-$5", "($2.00)", "$-1", "3"], "DOUBLE", [1234.5, -5, -2, -1, 3]),
    (["12,50 €", "3 €"], "DOUBLE", [12.5, 3]),
    (["USD 5", "USD 1,200"], "BIGINT", [5, 1200]),
    (["7%", "12.5 %", "-0.1%"], "DOUBLE", [0.07, 0.125, -0.001]),
    (["−3", "(4)", "2.50-", "1"], "DOUBLE", [-3, -4, -2.5, 1]),
    ([" 5 ", "6\t"], "BIGINT", [5, 6]),
]
CODES = [
    ["NA", "None", "null"],
    ["007", "7", "07"],
    ["1E5", "100000"],
    ["1_000", "2"],
    ["0x10", "2"],
    ["12345678901234567890", "12345678901234567891"],
    ["1234567890123456789", "2.5"],
    ["+4930123456", "+4930123457"],
    ["1.2.10", "1.2.11"],
    ["2-", "1"],
    ["$5", "€5"],
    ["5%", "5"],
    ["1,5", "2.5"],
    ["1,2,3", "4"],
    ["Yes", "No"],
    ["2024-02-30", "2024-01-01"],
    ["13/01/2024", "01/13/2024"],
    ["[a]", "[b]"],
    ["[1]", '["a"]'],
    ["１２", "3"],
]
DATES = [
    (["2024-01-31", "2024-02-01"], [date(2024, 1, 31), date(2024, 2, 1)]),
    (["08.11.2019", "26.02.2020"], [date(2019, 11, 8), date(2020, 2, 26)]),
    (["1/2/2024", "1/31/2024"], [date(2024, 1, 2), date(2024, 1, 31)]),
    (["01/01/2024", "02/02/2024"], [date(2024, 1, 1), date(2024, 2, 2)]),
    (["31/01/24", "1/2/2024", "2024-03-04"], [date(2024, 1, 31), date(2024, 2, 1), date(2024, 3, 4)]),
    (["2024/1/5", "2024.02.06"], [date(2024, 1, 5), date(2024, 2, 6)]),
    (["3 Jan 2024", "04-FEB-24", "March 5, 2024"], [date(2024, 1, 3), date(2024, 2, 4), date(2024, 3, 5)]),
    (["Monday, January 1, 2024"], [date(2024, 1, 1)]),
    (["2024-01-31T08:26:00.5", "2024-02-01"], [datetime(2024, 1, 31, 8, 26, 0, 500000), datetime(2024, 2, 1)]),
    (["12/1/2010 8:26", "12/23/2010 5:41 PM"], [datetime(2010, 12, 1, 8, 26), datetime(2010, 12, 23, 17, 41)]),
    (["2024-01-01T12:00:00+02:00", "2024-01-01 10:00Z"], [datetime(2024, 1, 1, 10)] * 2),
]
BEYOND_SAMPLE = 400
"""More rows than type inference samples in Python."""


@pytest.mark.parametrize(("cells", "kind", "values"), NUMBERS, ids=str)
def test_numbers(load, cells, kind, values):
    assert load.load_column(cells) == values
    assert load.types["x"] == kind
    assert load.load_column([""] * BEYOND_SAMPLE + cells)[BEYOND_SAMPLE:] == values


@pytest.mark.slow
@pytest.mark.parametrize("cells", CODES, ids=str)
def test_codes_stay_text_at_any_row(load, cells):
    assert load.load_column(cells) == cells
    for late in (cells[:1] * BEYOND_SAMPLE + cells[1:], cells[-1:] * BEYOND_SAMPLE + cells):
        assert load.load_column(late) == late


@pytest.mark.parametrize(("cells", "values"), DATES, ids=str)
def test_dates(load, cells, values):
    assert load.load_column(cells) == values
    assert load.load_column(cells[:1] * BEYOND_SAMPLE + cells)[BEYOND_SAMPLE:] == values


def test_a_late_fraction_is_not_rounded(load):
    load.load_file(load.save_file("x\n" + "1\n" * 100_000 + "2.6\n"), "")
    assert load.db.execute("select max(x) from t").to_arrow()[0][0].as_py() == 2.6


@pytest.mark.parametrize(("cell", "value"), [("5", 5), ("2024-01-31", date(2024, 1, 31)), ("TRUE", True)])
def test_markers_among_values_are_missing_and_counted(load, cell, value):
    assert load.load_column([cell, "NA", "n/a", "?", "", " ", "#DIV/0!"]) == [value] + [None] * 6
    assert "missing values: x (6" in load.notes


def test_markers_among_text_are_text_unless_named(load):
    assert load.load_column(["DE", "NA", "?", ""]) == ["DE", "NA", "?", None]
    assert "`missing`" in load.notes
    assert load.load_column(["DE", "NA", " ?"], "with missing '?'") == ["DE", "NA", None]


def test_missing_takes_numbers_and_lists(load):
    assert load.load_column(["1.5", "-999", "-999.0", "-999 ", "y"], "with missing [-999, 'y']") == [1.5] + [None] * 4


def test_note_names_the_unparsable_value(load):
    load.load_column(["1", "2", "about 3", "4"])
    assert "x (`about 3`)" in load.notes
    load.load_column(["1"] * BEYOND_SAMPLE + ["C5"])
    assert "x (`C5`)" in load.notes


def test_a_decimal_comma_in_a_semicolon_file(load):
    assert load.load_column(["261,96", "2"], delimiter=";") == [261.96, 2]
    assert "decimal comma: x" in load.notes


@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_ambiguous_separator_requires_decimal_option(load, cell):
    assert "with decimal ','" in load.get_error(f"k;x\na;{cell}\n")
    mark, other = cell[1], ".,"[cell[1] == "."]
    assert load.load_column([cell], f"with decimal '{mark}'", ";") == [1.234]
    assert load.load_column([cell], f"with decimal '{other}'", ";") == [1234]
    assert load(f"x;y\n{cell};2{other}5\n") == [(1234, 2.5)]


def test_a_comma_in_one_column_does_not_make_thousands_of_another(load):
    text = 'answers,score\n"1,2",1.234\n'
    assert "with decimal '.'" in load.get_error(text)
    assert load(text, "with decimal '.'") == [("1,2", 1.234)]


def test_ambiguous_date_order_requires_date_format(load):
    text = "k,x\na,01/02/2024\nb,03/04/2024\n"
    assert "date_format '%d/%m/%Y'" in load.get_error(text)
    assert load(text, "with date_format '%m/%d/%Y'")[0] == ("a", date(2024, 1, 2))
    assert load(text, "(x text) with header")[0] == ("a", "01/02/2024")
    assert load.load_column(["01/02/2024"] * BEYOND_SAMPLE + ["01/13/2024"])[0] == date(2024, 1, 2)
    assert load("a,b\n01/02/2024,13/02/2024\n") == [(date(2024, 2, 1), date(2024, 2, 13))]
    assert "date_format" in load.get_error("a,b,c\n01/02/2024,13/02/2024,02/13/2024\n")


def test_date_format(load):
    assert load("d,n\n20240131,123411\n", "with date_format '%Y%m%d'") == [(date(2024, 1, 31), 123411)]
    both = load("d,t\n01/02/2024,01/02/2024 08:30\n", "with date_format '%d/%m/%Y'")
    assert both == [(date(2024, 2, 1), datetime(2024, 2, 1, 8, 30))]
    assert "`12/31/2024`" in load.get_error("k,d\na,12/31/2024\n", "with date_format '%d/%m/%Y'")
    assert "%d/%m/%Y" in load.get_error("d\n1\n", "with date_format 'dd/mm/yyyy'")


def test_serial_numbers_are_dates_only_if_declared(load):
    assert load("Order Date\n45306\n") == [(45306,)]
    assert "type `date`" in load.notes
    assert load("45306\n", "(day date)") == [(date(2024, 1, 15),)]


def test_declared_types(load):
    text = "007,12,1.50,31/01/2024,yes,08:30\n8,013,NA,,no,?\n"
    actual = load(text, "(a text, b integer, c decimal(5, 2), d date, e boolean, f time)")
    assert [tuple(map(str, row)) for row in actual] == [
        ("007", "12", "1.50", "2024-01-31", "True", "08:30:00"),
        ("8", "13", "None", "None", "False", "None"),
    ]
    assert list(load.types.values()) == ["VARCHAR", "INTEGER", "DECIMAL(5,2)", "DATE", "BOOLEAN", "TIME"]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("integer", "1", "2.6"),
        ("tinyint", "1", "300"),
        ("double", "1", "two"),
        ("decimal(5, 1)", "1", "2.25"),
        ("date", "2024-01-01", "2024-01-01 08:00"),
        ("date", "2024-01-01", "2024-02-30"),
        ("boolean", "true", "maybe"),
    ],
)
def test_a_declared_type_never_changes_a_value(load, kind, good, bad):
    assert f"row 2 has `{bad}`" in load.get_error(f"{good}\n{bad}\n", f"(x {kind})")


def test_lists_and_guarded_text(load):
    assert load.load_column(['["salt, coarse","12\\" pan"]', "[]", ""]) == [["salt, coarse", '12" pan'], [], None]
    assert load.load_column(["[]"] * BEYOND_SAMPLE + ["[[1],[2,3]]"])[-1] == [[1], [2, 3]]
    assert load.load_column(["'=1+1", "''-x", "'tis"]) == ["=1+1", "'-x", "'tis"]
    assert "apostrophe" in load.notes


def test_text_is_normalized_with_a_note(load):
    assert load.load_column(["Köln", "Ko\u0308ln", " Köln\xa0", "a\xa0b"]) == ["Köln"] * 3 + ["a b"]
    assert "normalized whitespace and Unicode: x" in load.notes


def test_an_unknown_type_is_an_error(load):
    with pytest.raises(dmql.Error, match="type"):
        load("1\n", "(x wholenumber)")


@pytest.mark.parametrize("offset", [0, BEYOND_SAMPLE])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([" $1,200.50 ", " $-   ", " $   3.00 "], [1200.5, 0, 3]),
        (["5 €", "- €"], [5, 0]),
        (["1", ":", "..", "***", ": c"], [1, None, None, None, None]),
        (["7", "120 b", "3 ep"], [7, 120, 3]),
        (["7.5", "1.25*", "3 (p)"], [7.5, 1.25, 3]),
        (["5 d", "7 d"], ["5 d", "7 d"]),
        (["5", "7 m"], ["5", "7 m"]),
        (["14", "12 b", "3 f"], ["14", "12 b", "3 f"]),
    ],
)
def test_placeholders_and_flags(load, cells, values, offset):
    assert load.load_column(cells[:1] * offset + cells)[offset:] == values
    assert ("removed the flags" in load.notes) == (values[0] in (7, 7.5))


def test_an_assumed_decimal_point_between_tabs_is_noted(load):
    assert load.load_column(["1.234", "12.500"], delimiter="\t") == [1.234, 12.5]
    assert "`with decimal ','`" in load.notes
    load.load_column(["1.234", "12.5"], delimiter="\t")
    assert "decimal" not in load.notes


def test_missing_text_is_counted(load):
    load("Age,Cabin\n22,\n,C85\n26,\n")
    assert "missing values: Age (1), Cabin (2)" in load.notes.replace(" and ", ", ")
    load.load_column(["a", "", " ", "?"], "with missing '?'")
    assert "missing values: x (3)" in load.notes
