"""Creates the workspace of the current format that every later release must open, and records its query results.

Run `python -m tests.catalog.make_fixture` when the format's version increases. For a new kind of definition, which
earlier releases ignore, give a letter to follow the version. A released format's files never change.
"""

import contextlib
import gzip
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dmql
from dmql.catalog.workspace import FORMAT_VERSION
from tests.support import to_records

PEOPLE = "".join(
    f"{'?' if n % 13 == 5 else 20 + n * 7 % 45};{1000 + n * 37 % 900},5;{n % 3};{'ab'[n % 2]};"
    f"2020-{1 + n % 12:02}-15;{'yes' if n * 7 % 45 > 20 or n % 11 == 0 else 'no'}\n"
    for n in range(60)
)
SCRIPT = """
use database demo;
load 'people.csv' as people (age, income, place_key, team, joined date, buys)
  with delimiter ';' decimal ',' missing '?';
load 'people.csv' as more like people;
load baskets 'carts.csv' as carts;
create table places as from (values (0, 'Oslo', 'Norway'), (1, 'Bergen', 'Norway'), (2, 'Rome', 'Italy'))
  v(place_key, city, country);
create view seniors as from people where age > 50;
prepare people as clean deduplicate discard missing income sample 90% seed 3
  fill age with median fill team with 'a' bin income into 3 smooth age into 5 normalize age using zscore;

define hierarchy geography on places as city < country;
define hierarchy side for team as {'a'} < 'left', {'b'} < 'right', {'left', 'right'} < 'both';
define hierarchy stage for age as ..35 < 'young', 35.. < 'old';
define hierarchy wealth on people as 'low' if income < 1400, 'high' if income >= 1400;
define dimension places as (place_key, city, country);
define relationship people (place_key) references places (place_key);
define cube census [places, team]: heads = count(*), pay = sum(income) from people;

characterize people as profile in relevance to age, team;
mine associations as rules from carts with support 30% confidence 50%;
mine classification as tree from clean analyze buys with holdout 0;
mine classification as bayes from people analyze buys using bayes;
mine classification as network from people analyze buys using neural with holdout 0;
mine classification as rough from people analyze buys using rough with holdout 0;
mine prediction as line from people analyze income using linear with holdout 0;
mine prediction as steps from people analyze income with holdout 0 max_depth 2;
mine clusters as segments from people in relevance to age, income, team into 2;
"""
MODELS = ("tree", "bayes", "network", "rough", "line", "steps", "segments")
QUERIES = [
    "from seniors order by all limit 3",
    "from clean limit 5",
    "from profile",
    "from rules",
    "show relationships",
    "from bayes.metrics",
    "load 'people.csv' as again like people; select sum(income), count(age), max(joined) from again",
    "compute cube census; drill down on places",
    "characterize places in relevance to city generalize city",
    "characterize people in relevance to team, age, wealth generalize team, age",
    "predict rules from carts top 1",
    *(f"predict {name} from (from more limit 6)" for name in MODELS),
    "insert into people values (99, 5000, 0, 'a', '2021-01-01', 'no'); select income, count(*) as n from clean "
    "group by all order by all",
]


def write_sources():
    Path("people.csv").write_text(PEOPLE)
    Path("carts.csv").write_text("milk,bread\nmilk,bread,jam\nmilk\nbread,jam\n")


def fetch_records(db, query):
    """Return the rows of `query` without the `reason` column, whose wording may change."""
    result_rows = [{name: row[name] for name in row if name != "reason"} for row in to_records(db.execute(query))]
    return json.loads(json.dumps(result_rows, default=str))


def main():
    stem = Path(__file__).resolve().with_name(f"format_{FORMAT_VERSION}{''.join(sys.argv[1:])}")
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_sources()
        with dmql.connect(workspace="work.duckdb") as db:
            db.execute(SCRIPT)
        compressed = gzip.compress(Path("work.duckdb").read_bytes(), mtime=0)
        with dmql.connect(workspace="work.duckdb") as db:
            results = {query: fetch_records(db, query) for query in QUERIES}
    stem.with_suffix(".duckdb.gz").write_bytes(compressed)
    lines = ",\n".join(f"{json.dumps(query)}: {json.dumps(rows)}" for query, rows in results.items())
    stem.with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
