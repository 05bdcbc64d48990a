"""Each type of each source, against a DuckDB table built from the same literals, in a different timezone."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

import dmql
from tests.connectors.servers import SERVER_TIMEZONES
from tests.support import capture_error, run_cli, to_rows

CLIENT_TIMEZONE = "America/New_York"
INTEGERS = ["-7", "9", "12"]
FLOATS = ["0.1", "1.234567", "16777215"]
DECIMALS = ["-0.25", "9.5", "12.75"]
TEXTS = ["'Z'", "'a'", "'é'"]
DATES = ["'2019-12-31'", "'2020-02-29'", "'2021-07-04'"]
TIMES = ["'00:00:00.000007'", "'09:30:00'", "'23:59:59'"]
TIMESTAMPS = ["'2020-01-01 00:00:00.000007'", "'2020-11-01 01:30:00'", "'2021-03-14 02:30:00'"]
# The last two have the same local time in New York.
INSTANTS = ["'2020-01-01 00:30:00+02:00'", "'2020-11-01 05:30:00+00:00'", "'2020-11-01 01:30:00-05:00'"]
INTERVALS = ["'-2 hours'", "'9 days'", "'12 days 3 hours'"]
BOOLEANS = ["false", "true", "true"]
BYTES = ["'a'", "'ab'", "'b'"]
UUIDS = [f"'{digit * 8}-0000-4000-8000-000000000000'" for digit in "19a"]


def quote_all(*values):
    return [f"'{value}'" for value in values]


def build_array_case(declared, local_type, values):
    elements = [values[:1], [values[1], "null"], values[::-1]]
    local = [f"[{', '.join(f'cast({value} as {local_type})' for value in row)}]" for row in elements]
    remote = [f"array[{', '.join(f'cast({value} as {declared})' for value in row)}]" for row in elements]
    return f"{declared}[]", f"{local_type}[]", local, remote


# Each case has the declared type, DuckDB's type, three DuckDB literals, and the source's literals if they differ.
POSTGRES_SCALARS = [
    *((name, name, INTEGERS) for name in ("smallint", "integer", "bigint")),
    ("oid", "bigint", ["1", "9", "12"]),
    *((name, "double", FLOATS) for name in ("real", "float8")),
    ("numeric(6,2)", "decimal(6,2)", DECIMALS),
    ("nested_amount", "decimal(6,2)", DECIMALS),
    ("money", "decimal(19,2)", DECIMALS),
    ("boolean", "boolean", BOOLEANS),
    *((name, "varchar", TEXTS) for name in ("text", "varchar(5)", "char(5)", "name")),
    ("letter", "enum('é', 'a', 'Z')", TEXTS),
    ("bytea", "blob", BYTES),
    ("date", "date", DATES),
    ("time", "time", TIMES),
    ("timetz", "timetz", quote_all("01:00:00+02", "09:30:00-05", "23:00:00+00")),
    ("timestamp", "timestamp", TIMESTAMPS),
    ("timestamptz(3)", "timestamptz", INSTANTS),
    ("interval", "interval", [*INTERVALS[:2], "'1 year 2 months 3 hours'"]),
    ("interval day to second(2)", "interval", INTERVALS),
    ("uuid", "varchar", UUIDS),
    ("inet", "varchar", quote_all("10.0.0.1/8", "10.0.0.2", "::1")),
    ("cidr", "varchar", quote_all("10.0.0.0/8", "10.1.0.0/16", "10.1.1.1/32")),
    ("macaddr", "varchar", quote_all(*(f"08:00:2b:01:02:0{digit}" for digit in "123"))),
    *((name, "varchar", quote_all("1", "[1]", '{"a": 1}')) for name in ("json", "jsonb")),
    ("varbit", "varchar", quote_all("0", "10", "11")),
    ("int4range", "varchar", quote_all("[1,2)", "[3,9)", "empty")),
    ("point", "varchar", quote_all("(0,1)", "(1,2)", "(2,3)")),
    ("tsvector", "varchar", quote_all("''a''", "''b''", "''c''")),
]
TYPE_CASES = {
    "postgres": [
        *POSTGRES_SCALARS,
        *(build_array_case(*case) for case in POSTGRES_SCALARS),
        ("numeric", "decimal(38,2)", DECIMALS),
        build_array_case("numeric", "double", DECIMALS),
        ("amount_list", *build_array_case("numeric(6,2)", "decimal(6,2)", DECIMALS)[1:]),
    ],
    "mysql": [
        *((name, "bigint", INTEGERS) for name in ("tinyint", "smallint", "mediumint", "int", "bigint")),
        ("int unsigned", "bigint", ["0", "9", "4294967295"]),
        *((name, "ubigint", ["0", "9", "18446744073709551615"]) for name in ("bigint unsigned", "bit(64)")),
        ("year", "bigint", ["1901", "1999", "2155"]),
        *((name, "double", FLOATS) for name in ("float", "double")),
        *((name, "double", DECIMALS) for name in ("float(6,2)", "double(6,2)", "decimal(50,2)")),
        ("decimal(6,2)", "decimal(6,2)", DECIMALS),
        *((name, "boolean", BOOLEANS) for name in ("boolean", "bit(1)")),
        *((name, "varchar", TEXTS) for name in ("char(5)", "varchar(5) charset latin1", "tinytext", "longtext")),
        *((f"{name}('é', 'a', 'Z')", "varchar", TEXTS) for name in ("enum", "set")),
        *((name, "blob", BYTES) for name in ("varbinary(5)", "blob")),
        ("date", "date", DATES),
        ("time(6)", "interval", quote_all("-100:00:00.5", "09:30:00", "838:00:00")),
        ("datetime(6)", "timestamp", TIMESTAMPS),
        ("timestamp(6) null", "timestamptz", INSTANTS, quote_all("2020-01-01 04:00", "2020-11-01 11:00", "2020-11-01 12:00")),
        ("uuid", "varchar", UUIDS),
        ("inet6", "varchar", quote_all("::1", "::2", "fe80::1")),
        ("json", "varchar", quote_all("1", "[1]", '{"a": 1}')),
    ],
    "sqlite": [
        ("integer", "bigint", INTEGERS),
        ("real", "double", FLOATS),
        ("numeric", "double", DECIMALS),
        ("boolean", "boolean", BOOLEANS),
        ("text collate nocase", "varchar", TEXTS),
        ("blob", "blob", BYTES, [f"cast({value} as blob)" for value in BYTES]),
        ("date", "date", DATES),
        ("datetime", "timestamp", TIMESTAMPS),
        ("datetime", "timestamptz", INSTANTS),
        ("timestamp", "timestamptz", INSTANTS, quote_all("2019-12-31T22:30:00Z", "2020-11-01 05:30", "2020-11-01 08:30+02:00")),
    ],
    "spark": [
        *((name, name, INTEGERS) for name in ("tinyint", "smallint", "integer", "bigint")),
        *((name, "double", FLOATS) for name in ("float", "double")),
        ("decimal(38,10)", "decimal(38,10)", DECIMALS),
        ("boolean", "boolean", BOOLEANS),
        *((name, "varchar", TEXTS) for name in ("string", "varchar(5)", "char(5)")),
        ("binary", "blob", BYTES, ["X'61'", "X'6162'", "X'62'"]),
        ("date", "date", DATES, [f"date {value}" for value in DATES]),
        ("timestamp_ntz", "timestamp", TIMESTAMPS, [f"timestamp_ntz {value}" for value in TIMESTAMPS]),
        ("timestamp", "timestamptz", INSTANTS, [f"timestamp {value}" for value in INSTANTS]),
        ("interval day to second", "interval", INTERVALS, [f"cast(interval {value} as interval day to second)" for value in INTERVALS]),
        ("interval year to month", "interval", quote_all("-1 month", "9 months", "1 year"), [f"interval '{value}' year to month" for value in ("-0-1", "0-9", "1-0")]),
        ("array<float>", "double[]", ["[0.1]", "[1.5, null]", "[9]"], ["array(0.1)", "array(1.5, null)", "array(9)"]),
        ("map<string,int>", "varchar", quote_all(*(f'{{"a":{n}}}' for n in "123")), [f"map('a', {n})" for n in "123"]),
    ],
}  # fmt: skip
POSTGRES_TYPES = [
    "create domain amount as numeric(6,2)",
    "create domain nested_amount as amount",
    "create domain amount_list as nested_amount[]",
    "create type letter as enum ('é', 'a', 'Z')",
]
all_sources = pytest.mark.parametrize("server", ["sqlite", "postgres", "pgbouncer", "mysql", "spark"], indirect=True)
zoned_sources = pytest.mark.parametrize("server", ["postgres", "mysql", "spark"], indirect=True)


def build_table_statements(name, types, columns, storage=""):
    declarations = ", ".join(f"v{index} {declared}" for index, declared in enumerate(types))
    rows = [f"({', '.join(row)})" for row in [*zip(*columns, strict=True), ["null"] * len(types)]]
    create = f"create table {name} ({declarations}) {storage}"
    return f"drop table if exists {name}", create, f"insert into {name} values {', '.join(rows)}"


def create_table(server, name, types, columns):
    server.execute(*build_table_statements(name, types, columns, "using parquet" * (server.kind == "spark")))


@all_sources
def test_every_type_matches_a_local_table(server, remote, subtests):
    cases = TYPE_CASES[server.kind]
    if server.kind == "postgres":
        server.execute(*POSTGRES_TYPES)
    create_table(server, "typed", [case[0] for case in cases], [case[-1] for case in cases])
    remote.execute(f"set timezone = '{CLIENT_TIMEZONE}'")
    remote.execute(";".join(build_table_statements("expected", [c[1] for c in cases], [c[2] for c in cases])[1:]))

    def assert_same(template):
        actual, expected = (to_rows(remote.execute(template.format(name))) for name in ("shop.typed", "expected"))
        assert sorted(map(repr, actual)) == sorted(map(repr, expected))

    assert_same("select typeof(columns(*)) from {}")
    assert_same("select * from {}")
    for index, (declared, local_type, values, *_) in enumerate(cases):
        name, value = f"v{index}", f"cast({values[1]} as {local_type})".replace("{", "{{").replace("}", "}}")
        with subtests.test(declared):
            assert_same(f"select min({name}), max({name}), count({name}) filter ({name} > {value}) from {{}}")
            assert_same(f"select {name}, count(*) from {{}} where {name} = {value} or {name} < {value} group by 1")


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_every_builtin_postgres_type_is_readable(server, remote):
    query = (
        "select format_type(oid, null) from pg_type where oid < 10000 and typtype in ('b', 'r', 'm') and typarray > 0"
    )
    types = [f"{name}{suffix}" for (name,) in server.execute(query) for suffix in ("", "[]")]
    create_table(server, "builtin", types, [[] for _ in types])
    assert to_rows(remote.execute("from builtin")) == [(None,) * len(types)]


@zoned_sources
def test_instants_are_compared_as_instants_and_dated_in_the_server_timezone(server, remote):
    now = datetime.now(UTC)
    instants = [now - timedelta(hours=hours, minutes=30) for hours in range(12)]
    instants.append(datetime(2019, 12, 31, 23, 30, tzinfo=UTC))
    function = {"postgres": "to_timestamp", "mysql": "from_unixtime", "spark": "timestamp_seconds"}[server.kind]
    declared = "timestamptz" if server.kind == "postgres" else "timestamp"
    create_table(server, "events", [declared], [[f"{function}({value.timestamp():.0f})" for value in instants]])
    recent = "select count(*) from events where v0 > now() - interval 3 hour"
    earliest = "select distinct cast(v0 as date), year(v0) from events where v0 <= '2020-01-01 01:30:00+02:00'"
    assert to_rows(remote.execute(earliest)) == [(date(2020, 1, 1), 2020)], SERVER_TIMEZONES[server.kind]
    assert to_rows(remote.execute(recent)) == [(3,)]
    remote.execute(f"set timezone = '{CLIENT_TIMEZONE}'")
    assert to_rows(remote.execute(earliest)) == [(date(2019, 12, 31), 2019)]
    assert to_rows(remote.execute(recent)) == [(3,)]
    if server.kind != "spark":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", CLIENT_TIMEZONE)
            assert run_cli(server.address, "--format", "csv", "-c", recent).stdout.split()[-1] == "3"


@pytest.mark.parametrize(
    ("server", "declared", "values", "selected", "expected"),
    [
        ("postgres", "numeric", ["250000.123456"], "max(v0 * 1.0834567)", Decimal("250000.123456") * Decimal("1.0834567")),
        ("postgres", "numeric", ["4000000001.5"], "sum(v0 * v0)", Decimal("4000000001.5") ** 2),
        ("spark", "decimal(38,10)", ["0.0000012345"], "sum(v0 * 1.5)", Decimal("0.00000185175")),
        ("spark", "decimal(38,10)", ["0.0000012345"], "max(v0 + 0.00000000001)", Decimal("0.00000123451")),
        ("spark", "char(5)", ["'a'", "'a '", "'ab'"], "count(*) filter (v0 = 'a' and length(v0) = 1)", 2),
        ("mysql", "float", ["1234567", "1234568", "16777215"], "[sum(v0), count(distinct v0)]", [19246350, 3]),
        ("mysql", "float", ["0", "-1.0000001", "1.0000002"], "[min(v0), max(v0)]", [-1.0000001, 1.0000002]),
        ("sqlite", "datetime", quote_all("2020-01-01 12:00+02:00", "2020-01-01 11:00+00:00"), "min(v0)", datetime(2020, 1, 1, 10, tzinfo=UTC)),
        ("sqlite", "integer", ["1700000000000000"] * 6000, "[sum(v0), cast(avg(v0) as hugeint)]", [6000 * 17 * 10**14, 17 * 10**14]),
        ("sqlite", "integer", ["-9223372036854775807", "-5", "3"], "sum(v0)", -(2**63) - 1),
        ("sqlite", "integer", ["3000000001"] * 2, "sum(v0 * v0)", 2 * 3000000001**2),
        ("sqlite", "datetime", quote_all("2020-01-01 00:00:00.000002", "2020-01-01 00:00:00.000004"), "avg(v0)", datetime(2020, 1, 1, microsecond=3)),
    ],
    indirect=["server"],
    ids=lambda value: str(value)[:14],
)  # fmt: skip
def test_aggregates_are_exact(server, remote, declared, values, selected, expected):
    create_table(server, "exact", [declared], [values])
    assert to_rows(remote.execute(f"select {selected} from exact")) == [(expected,)]


@pytest.mark.parametrize("server", ["sqlite"], indirect=True)
@pytest.mark.parametrize("query", ["select sum(v0 * v0) from {}", "select count(*) from {} where v0 * v0 > 0"])
def test_integer_overflow_is_the_local_error(server, remote, query):
    create_table(server, "large_integers", ["integer"], [["4000000001"]])
    remote.execute("create table copied as from large_integers")
    actual, expected = (capture_error(remote, query.format(name)).message for name in ("large_integers", "copied"))
    assert actual == expected and "overflow" in actual.lower()


@pytest.mark.parametrize("server", ["sqlite"], indirect=True)
def test_an_unknown_sqlite_collation_is_ignored(server):
    connection = server.open()
    connection.create_collation("localized", lambda left, right: 0)
    connection.executescript(
        "create table contacts (name text collate localized, age integer collate localized, born date collate localized);"
        "create index contact_names on contacts (name);"
        "insert into contacts values ('a', 1, '2020-01-01'), ('A', '', ''), ('a', 3, '2020-01-02')"
    )
    connection.close()
    with dmql.connect(server.address) as db:
        query = (
            "select name, max(age), count(distinct born) from contacts where name in ('a', 'A') group by 1 order by 1"
        )
        assert to_rows(db.execute(query)) == [("A", None, 0), ("a", 3, 2)]
        assert to_rows(db.execute("select count(*) from contacts a join contacts b using (name, age)")) == [(2,)]


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_multidimensional_arrays_keep_their_shape(server, remote):
    server.execute("create domain pair as integer[]")
    grids = quote_all("{{1,2},{3,4}}", "{{1,2,3,4}}")
    pairs = ["array[cast('{1,2}' as pair), cast('{3}' as pair)]"] * 2
    create_table(server, "grids", ["integer[]", "pair[]"], [grids, pairs])
    result = remote.execute("select v0::json::integer[][], v1 from grids where v0 is not null order by 1")
    assert to_rows(result) == [([[1, 2], [3, 4]], "[[1,2],[3]]"), ([[1, 2, 3, 4]], "[[1,2],[3]]")]
    assert "`v0` has multidimensional arrays, so it is read as JSON text" in result.notes
    assert to_rows(remote.execute("select count(distinct v0) from grids")) == [(2,)]


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_a_mysql_enum_has_text_order_until_it_is_cast(server, remote):
    declared = "enum('small', 'large')"
    create_table(server, "sizes", [declared], [quote_all("small", "large")])
    assert to_rows(remote.execute(f"select max(v0), max(v0::{declared}) from sizes")) == [("small", "large")]


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_enums_and_addresses_have_the_order_of_the_server(server, remote, subtests):
    server.execute("create type size as enum ('small', 'it''s large')", "alter type size add value 'mid' after 'small'")
    sizes = quote_all("small", "mid", "it''s large") * 3
    addresses = ["10.0.0.9", "10.0.0.10", "9.1.1.1", "10.0.0.200/8", "::1", "::ffff:1.2.3.4", "fe80::2", "a::/16", "::"]
    create_table(server, "ordered", ["size", "size", "inet"], [sizes, sizes[::-1], quote_all(*addresses)])
    queries = [
        "select v0 from ordered order by v0",
        "select min(v0), max(v0) from ordered",
        "select count(*) from ordered where v0 > 'small'",
        "select count(*) from ordered where v0 < v1",
        "select count(*) from ordered where v0 = 'mid'",
        "select count(*) from (select v0 as s from ordered) t where s between 'small' and 'mid'",
        "select v2 from ordered order by v2",
        "select distinct v2 as address from ordered where v2 is not null order by 1 desc",
        "select min(v2), max(v2) from ordered",
        "select v0, max(v2) as highest from ordered group by 1 order by highest",
        "select count(*) from ordered where v2 > '10.0.0.9'",
        "select count(*) from (select v2 as a from ordered) t where a between '9.0.0.0' and '10.0.0.10'",
    ]
    for query in queries:
        with subtests.test(query):
            expected = [json.loads(row) for (row,) in server.execute(f"select to_json(t)::text from ({query}) t")]
            assert to_rows(remote.execute(query)) == [tuple(row.values()) for row in expected]
    assert to_rows(remote.execute("select count(*) from ordered where v0 >= :size", {"size": "mid"})) == [(6,)]
