"""Reports have totals, multi-row headers, preambles and footnotes around the table."""

import csv
import io
import random

import pytest

from tests.io.test_formats import build_workbook

SALES = [("north", 10), ("north", 20), ("south", 30), ("south", 45)]
DETAILS = "north,10/north,20/south,30/south,45"


def to_text(rows):
    return rows.replace("/", "\n") + "\n"


@pytest.fixture(params=["csv", "xlsx"])
def load_grid(request, load):
    """Load comma-delimited text, or the same cells in a workbook."""

    def load_text(text, rest=""):
        if request.param == "csv":
            return load(text, rest)
        return load(build_workbook(A=list(csv.reader(io.StringIO(text)))), rest, name="f.xlsx")

    return load_text


@pytest.mark.parametrize(
    "rows",
    [
        "north,10/north,20/north Total,30/south,30/south,45/south Total,75/Grand Total,105",
        "north,10/north,20/Subtotal,30/south,30/south,45/Subtotal,75",
        "Total,105/Total north,30/north,10/north,20/Total south,75/south,30/south,45",
        "Total,105/north,10/north,20/north Total,30/south,30/south,45/south Total,75",
        "north,10/north,20/,30/south,30/south,45/,75/,105",
        f"Total,105/{DETAILS}",
        f"{DETAILS}/Total,106",
        f"{DETAILS}/,105",
        f"{DETAILS}/All,105",
        f"{DETAILS}/Total,105/Source: the ledger,",
    ],
)
def test_totals_are_skipped_with_a_note(load, load_grid, rows):
    assert load_grid(to_text(f"region,sales/{rows}")) == SALES
    assert "with the sum of other rows" in load.notes


@pytest.mark.parametrize(
    "rows",
    [
        "Colgate,1/Total,1",
        "Shell,5/BP,7/Total,6",
        "Shell,5/BP,7/Total,12/Shell,4/BP,4/Total,3",
        "Shell,0/BP,0/Total,0",
        "a,1/,9/b,2/c,3/,15",
        "a,1/b,2/,3",
    ],
)
def test_rows_without_evidence_of_a_total_are_kept(load, rows):
    assert len(load(to_text(f"brand,n/{rows}"))) == rows.count("/") + 1


@pytest.mark.parametrize(
    "rows",
    [
        "id,name,price/1,Crest,9/2,Aim,8/3,Colgate Total,7",
        "id,function/0,count/1,min/2,max/3,sum/4,avg",
        "brand,rank,price/Shell,1,1.85/BP,2,1.79/Total,3,1.81/Esso,4,1.9",
        "rank,brand/4,Esso/3,Total/2,BP/1,Shell",
    ],
)
def test_a_row_number_is_no_evidence_of_a_total(load_grid, rows):
    assert len(load_grid(to_text(rows))) == rows.count("/")


def test_a_total_with_a_row_number_is_skipped(load_grid):
    assert load_grid(to_text("id,k,n/1,a,10/2,b,20/3,Total,30")) == [(1, "a", 10), (2, "b", 20)]


@pytest.mark.parametrize(
    "rows",
    [
        "name,description/id,The key/name,The full name",
        "word/the/word/of",
        "/".join(["lemma,gloss", "lemma,a headword", *(f"w{n},g{n}" for n in range(20))]),
        "# Name,City/Kim,Rome/Lee,Oslo",
        "# of rooms,city/1,Rome",
        "region,1,2,3,4,5,6/north,9,8,9,7,9,8/south,4,5,4,6,4,5",
    ],
)
def test_a_header_that_resembles_data_or_a_comment_is_kept(load, load_grid, rows):
    header, *body = rows.split("/")
    assert len(load_grid(to_text(rows))) == len(body)
    assert list(load.types) == header.split(",")


def test_totals_in_other_number_formats(load):
    assert load("k;x\na;1.000,25 €\nb;2,50 €\nSumme;1.002,75 €\n") == [("a", 1000.25), ("b", 2.5)]
    assert load("id,x,mean\n1,10.4,2\n2,20.3,4\nTotal,31,3\n") == [(1, 10.4, 2), (2, 20.3, 4)]
    assert load(to_text("k,n/Colgate Total,5/Crest,3/Total,8")) == [("Colgate Total", 5), ("Crest", 3)]


def test_rounded_totals_and_totals_beside_averages(load):
    for rows in ("a,1234/b,2345/Total,3600", "a,1.4/b,2.3/Total,4", "a,49%/b,50%/Total,100%"):
        assert len(load(to_text(f"k,n/{rows}"))) == 2
    assert len(load(to_text("k,n,x,y,z/a,1,2,4,6/b,2,4,6,8/Total,3,3,5,7"))) == 2


def test_rollup_rows(load):
    rows = "north,a,10/north,b,20/north,,30/south,c,1/south,,1/,,31"
    assert load(to_text(f"region,city,n/{rows}")) == [("north", "a", 10), ("north", "b", 20), ("south", "c", 1)]
    assert load(to_text("region,city,n/north,a,110/north,,7/south,c,1/,,118"))[1:] == [
        ("north", None, 7),
        ("south", "c", 1),
    ]


def test_preambles_as_wide_as_the_table(load):
    assert load(to_text("Source,x/Unit,y//year,n/2019,2/2020,4")) == [(2019, 2), (2020, 4)]
    assert list(load.types) == ["year", "n"]
    assert load(to_text("# first, second/name,city/Kim,Rome")) == [("Kim", "Rome")]


def test_keep_all_rows(load_grid):
    assert len(load_grid(to_text(f"k,n/{DETAILS}/Total,105/Note: provisional,"), "with keep_all_rows")) == 6


@pytest.mark.parametrize("seed", range(4))
def test_nested_subtotals_leave_the_generated_rows(load, seed):
    generator, expected, lines = random.Random(seed), [], ["region,city,amount"]
    for region in "abcdef":
        start = len(expected)
        for city in "uvwxyz":
            rows = [(region, city, generator.randint(-50, 999)) for _ in range(generator.randint(1, 5))]
            expected += rows
            lines += [f"{region},{city},{row[2]}" for row in rows] + [f",{city} Total,{sum(row[2] for row in rows)}"]
        lines.append(f"{region} Total,,{sum(row[2] for row in expected[start:])}")
    assert load("\n".join([*lines, f"Grand Total,,{sum(row[2] for row in expected)}"])) == expected


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (",Sales,,Returns,/region,2023,2024,2023,2024", "Sales_2023 Sales_2024 Returns_2023 Returns_2024"),
        ("region,Sales,,Returns,/,2023,2024,2023,2024", "Sales_2023 Sales_2024 Returns_2023 Returns_2024"),
        ("Report,,,,/region,Sales,,Returns,/region,Q1,Q2,Q1,Q2", "Sales_Q1 Sales_Q2 Returns_Q1 Returns_Q2"),
        (",a,a,b,b/,x,y,x,y/region,,,,", "a_x a_y b_x b_y"),
        (",all,,,/,a,,b,/region,x,y,x,y", "all_a_x all_a_y all_b_x all_b_y"),
        ("Report,,,,/region,2021,2022,2023,2024", "2021 2022 2023 2024"),
        ('"Source","x",//"Updated","2024-01-31",//region,2021,2022,2023,2024', "2021 2022 2023 2024"),
        ('"Source","x",/"Unit","y",/"Scope","z",/region,2021,2022,2023,2024', "2021 2022 2023 2024"),
        ("# one, two, three, four, five/#six, seven/region,a,b,c,d", "a b c d"),
    ],
)
def test_header_rows(load, load_grid, header, names):
    assert load_grid(to_text(f"{header}/north,1,2,3,4/south,5,6,7,8")) == [("north", 1, 2, 3, 4), ("south", 5, 6, 7, 8)]
    assert list(load.types) == ["region", *names.split()]


def test_merged_header_cells(load):
    def merge_cells(sheet):
        sheet.merge_range("A1:A2", "region")
        sheet.merge_range("B1:C1", "Sales")
        sheet.merge_range("D1:E1", "Returns")

    book = build_workbook(merge_cells, A=[[], [None, 2023, 2024, 2023, 2024], ["north", 1, 2, 3, 4]])
    assert load(book, name="f.xlsx") == [("north", 1, 2, 3, 4)]
    assert list(load.types) == ["region", "Sales_2023", "Sales_2024", "Returns_2023", "Returns_2024"]


@pytest.mark.parametrize(
    "footnotes",
    [
        "/1 Provisional figures/2 Revised, see the annex",
        "1,Provisional figures/2,Revised figures",
        "(1) Provisional,/(2) Revised,",
        "/Footnotes:/1,Provisional figures//How to cite: Table 7",
        "Source: ONS, 2024, table 7",
        "* estimated",
        "1 Provisional figures,/2 Revised figures,",
    ],
)
def test_footnotes_are_skipped_with_a_note(load, load_grid, footnotes):
    assert load_grid(to_text(f"region,sales/{DETAILS}/{footnotes}")) == SALES
    assert "below the table" in load.notes


def test_footnotes_below_a_long_table(load):
    assert len(load("k,n\n" + '"a\nb",1\n' * 20_000 + "Source: the ledger,\n")) == 20_000


@pytest.mark.parametrize(
    "rows",
    [
        "a,1/New Zealand,",
        "1,Kim Lee/2,Ann Day//3,Bo Fox",
        "1. Food,1/2. Rent,",
        "a,1//b,2",
        "Emma,Austen/Notes: a life,Kim",
        "High St,Oslo/1 Main St,Rome",
        "#2 pencil,3/#fff,4",
        "Bayern,3/Ajax,2/1. FC Köln,",
        "High St,1/Low St,2/1 Main St,",
        "A,1/B,2/1,not known",
        "a,x/b,y/(NA),not given",
        "x,add/y,subtract/*,multiply two numbers",
        "revenue,7/# of orders,/# of users,unknown/cost,3",
    ],
)
def test_data_that_resembles_annotations_is_kept(load, rows):
    assert len(load(to_text(f"k,v/{rows}"))) == len(list(filter(None, rows.split("/"))))


def test_comments(load):
    assert load(to_text("k,n/a,1/# checked, twice/b,2/# one, two, three/c,3")) == [("a", 1), ("b", 2), ("c", 3)]
    assert "2 comment lines" in load.notes
    assert load(to_text("# of rooms,price/1,2/3,4")) == [(1, 2), (3, 4)]
    assert list(load.types) == ["# of rooms", "price"]


@pytest.mark.parametrize("rows", ["a,1/b,2/c,3/,6", "a,50/b,30/c,20/,100", ",12/a,5/b,3/c,4"])
def test_an_unlabeled_row_that_may_equal_a_sum_by_coincidence_is_an_error(load, rows):
    assert "keep_all_rows" in load.get_error(to_text(f"k,n/{rows}"))
    assert len(load(to_text(f"k,n/{rows}"), "with keep_all_rows")) == 4


def test_a_short_phrase_below_an_empty_row_is_a_value(load_grid):
    assert load_grid(to_text("k,x,y/Peru,1,2/,,/New Zealand,,")) == [("Peru", 1, 2), ("New Zealand", None, None)]
    assert load_grid(to_text("k,x,y/Peru,1,2/,,/All figures are provisional,,")) == [("Peru", 1, 2)]


@pytest.mark.parametrize("name", ["f.csv", "f.tsv"])
@pytest.mark.parametrize("phrase", ["New Zealand", "the United Kingdom of Great Britain", "Source: unknown"])
def test_an_export_with_a_row_of_nulls_round_trips(load, name, phrase):
    path, expected = load.directory / name, [("a", 1, 2.5), (None, None, None), (phrase, None, None)]
    rows = "from (values ('a', 1, 2.5), (null, null, null), (:phrase, null, null)) t(k, n, x)"
    load.db.execute(
        f"create or replace table source as {rows}; export source to :path", {"path": path, "phrase": phrase}
    )
    assert load.load_file(path) == expected


@pytest.mark.parametrize(
    "rows", ["k,36,60/a,1,2/b,3,4", "grade,home,12,24,36/A,own,7,8,9", "colour,shade/red,dark/colour,light"]
)
def test_a_first_row_that_may_be_names_or_data_is_an_error(load, rows):
    assert "`with header` or `with no_header`" in load.get_error(to_text(rows))
    assert len(load(to_text(rows), "with header")) == rows.count("/")
    assert len(load(to_text(rows), "with no_header")) == rows.count("/") + 1


@pytest.mark.parametrize(
    "rows", ["t1,milk/t2,tea/t30,jam", "Kim,k@a.org/Lee,lee@b.com", "ann,milk/ann,tea", "a,1,2/a,3,4", "a,60,36/b,1,2"]
)
def test_a_first_row_that_resembles_the_others_is_data(load_grid, rows):
    assert len(load_grid(to_text(rows))) == rows.count("/") + 1


def test_a_header_with_no_evidence_is_reported(load):
    assert load(to_text("Kim,Rome/Lee,Oslo")) == [("Lee", "Oslo")]
    assert "`with no_header`" in load.notes


@pytest.mark.parametrize("rows", ["Kim,x,1990/Lee,y,40/Bo,z,3", "/Kim,x,old/Lee,y,young", "Kim,x,unknown/Lee,y,40"])
def test_a_header_with_an_empty_name_is_no_title(load, load_grid, rows):
    assert load_grid(to_text(f"name,,age/{rows}"))[0][0] == "Kim"
    assert list(load.types) == ["name", "column2", "age"]


def test_a_row_that_may_be_a_title_or_the_header_is_an_error(load):
    text = to_text("customer,,age/Kim,x,unknown/Lee,y,40")
    assert "`with skip 0`" in load.get_error(text)
    assert len(load(text, "with skip 0")) == 2
    assert load(to_text("Report,,Page 1/region,x,y/north,1,2")) == [("north", 1, 2)]
