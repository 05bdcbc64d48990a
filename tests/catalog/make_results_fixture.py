"""Writes a workspace with a saved result of every mining kind and method, its model files, and the expected rows.

Run `python -m tests.catalog.make_results_fixture NAME` to add the directory `results_NAME` for a new format, kind or
method. The directory of a released format never changes.
"""

import contextlib
import gzip
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dmql
from tests.support import to_records

SETUP = """
create table people as select
  case when n % 13 <> 5 then 20 + n * 7 % 45 end as age,
  (1000 + n * 37 % 900 + case when n = 17 then 9000 else 0 end)::double as income,
  ['a', 'b', 'c'][1 + n % 3] as team,
  n % 4 = 0 as is_member,
  date '2020-01-15' + (n * 11)::int as joined,
  case when n * 7 % 45 > 20 or n % 11 = 0 then 'yes' else 'no' end as buys,
  case when buys = 'yes' then 'a very good product' else 'the parcel came late' end || ', said buyer ' || n as remark
from range(60) t(n);
create table teams as from (values ('a', 3), ('b', 5), ('c', 8)) t(team, floor);
define relationship people (team) references teams (team);
create table new_people as select *, if(is_member, 'good product', 'late parcel') as remark from (values
  (25, 1100.0, 'a', true, date '2020-03-01'), (61, 1800.0, 'b', false, date '2021-06-01'),
  (null, 1400.0, 'unseen', null, null), (44, null, 'c', true, date '2020-11-20')
) t(age, income, team, is_member, joined);
create table purchases as select
  n // 9 as customer_id, n // 3 as order_id, date '2020-01-01' + (n // 3 * 16)::int as date,
  ['milk', 'bread', 'jam', 'tea'][1 + (n * n // 5 + n) % 4] as item, 1 + n % 5 as quantity
from range(72) t(n);
create table carts as from (values (1, 'milk'), (2, 'jam'), (2, 'tea')) t(order_id, item);
prepare people as clean fill age with mean fill team with mode bin income into 3 using frequency normalize age;
prepare people as binned fill age with median bin age into 2 bin income into 2;
"""
CLASSIFIERS = ("c45", "id3", "cart", "bayes", "neural", "rough", "tree", "option_tree", "logistic")
ENSEMBLES = ("forest", "boosting", "auto")
# Each maps a result name to its mining kind and the clauses that follow the name. Only MODELS can be exported.
MODELS = {
    **{
        f"classification_{method}": ("classification", f"from people analyze buys using {method}")
        for method in CLASSIFIERS
    },
    **{
        f"prediction_{method}": (
            "prediction",
            f"from (select * exclude buys from people) where income < 5000 analyze income using {method}",
        )
        for method in ("tree", "linear", "neural")
    },
    **{
        f"{kind}_{method}": (kind, f"from {rows} using {method} with max_trees 5")
        for kind, rows in (
            ("classification", "people analyze buys"),
            ("prediction", "people analyze age in relevance to joined, team"),
        )
        for method in ENSEMBLES
    },
    "text_classifier": ("classification", "from people analyze buys in relevance to remark using bayes"),
    "related_classifier": ("classification", "from people analyze buys in relevance to team across tables"),
    "located_clusters": (
        "clusters",
        "from people in relevance to age - 30 as latitude, income / 100 as longitude into 2",
    ),
    "clusters_kmeans": ("clusters", "from people in relevance to age, team, joined into 2 using kmeans"),
    "prepared_classifier": ("classification", "from clean analyze buys in relevance to age * 2 as twice, income, team"),
    "prepared_clusters": ("clusters", "from clean in relevance to age, income into 2"),
}
OTHER_RESULTS = {
    "clusters_hierarchical": ("clusters", "from people in relevance to age, team, joined into 3 using hierarchical"),
    "clusters_dbscan": ("clusters", "from people in relevance to age, team using dbscan with radius 0.5 min_points 3"),
    "clusters_hdbscan": ("clusters", "from people in relevance to age, joined using hdbscan"),
    "findings": ("profile", "from people"),
    "correlated": ("correlations", "from people top 5"),
    "determined": ("dependencies", "from purchases"),
    "outlook": ("forecast", "from purchases analyze sum(quantity) over date generalize date to month with horizon 2"),
    "causes": (
        "changes",
        "from purchases analyze sum(quantity) in relevance to item"
        " for b where order_id > 11 versus a where order_id <= 11",
    ),
    "words": ("terms", "from people in relevance to remark top 5"),
    "themes": ("topics", "from people in relevance to remark into 2"),
    "rules": ("associations", "from purchases of item per order_id with support 20% confidence 50%"),
    "prepared_rules": ("associations", "from binned in relevance to age, income, buys with support 20% confidence 60%"),
    "frequent_itemsets": ("itemsets", "from purchases of item per order_id with support 30%"),
    "characterization": ("characteristics", "from people in relevance to team, buys"),
    "contrast": (
        "comparison",
        "for yes where buys = 'yes' versus no where buys = 'no' from people in relevance to team",
    ),
    "ranking": ("relevance", "from people analyze buys"),
    "summary": ("statistics", "from people in relevance to age, team"),
    "anomalies": ("outliers", "from people"),
    "trend": ("trends", "from purchases analyze sum(quantity) over date generalize date to month"),
    "buyers": ("subgroups", "from people analyze buys = 'yes' top 3"),
    "journeys": ("sequences", "from purchases of item per customer_id over date with support 80% top 5"),
    "minimal_attributes": ("reducts", "from binned analyze buys in relevance to age, income, team"),
    "regions": ("approximations", "from binned analyze buys in relevance to age, income, team"),
}
BASKET_MODELS = {
    "associations_eclat": ("associations", "from purchases of item per order_id with support 20%"),
    "associations_apriori": ("associations", "from purchases of item per order_id using apriori with support 20%"),
    "recommender": ("recommendations", "from purchases of item per order_id"),
}
DRILLED_RESULTS = (
    "classification_tree clusters_kmeans rules characterization trend buyers journeys causes words".split()
)
RULE_QUERIES = ["predict rules from carts top 2", "predict prepared_rules from new_people top 2"]


def fetch_records(connection, query):
    """Return JSON-compatible rows, without the `reason` column, whose wording may change."""
    rows = [
        {name: value for name, value in row.items() if name != "reason"}
        for row in to_records(connection.execute(query))
    ]
    return json.loads(json.dumps(rows, default=str))


def write_fixture(output_directory):
    output_directory.mkdir()
    queries = ["from new_people", "from clean limit 3", "from binned limit 3", *RULE_QUERIES]
    queries += [f"predict {name} from new_people" for name in MODELS]
    queries += [f"predict {name} from carts top 2" for name in BASKET_MODELS]
    queries += [f"drill through {name} row 1 as drilled; select count(*) from drilled" for name in DRILLED_RESULTS]
    with TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        with dmql.connect(workspace="work.duckdb") as connection:
            connection.execute(SETUP)
            for name, (kind, clauses) in (MODELS | BASKET_MODELS | OTHER_RESULTS).items():
                assert len(connection.execute(f"mine {kind} as {name} {clauses}")), f"{name} has no rows"
                side_tables = connection.execute(
                    "select table_name from duckdb_tables() where schema_name = :name order by all", {"name": name}
                )
                queries.append(f"from {name}")
                queries += [f"from {name}.{row['table_name']} limit 5" for row in to_records(side_tables)]
            for name in MODELS | BASKET_MODELS:
                connection.execute(f"export model {name} to '{name}.json'")
        for path in [Path("work.duckdb"), *Path().glob("*.json")]:
            (output_directory / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        with dmql.connect(workspace="work.duckdb") as connection:
            lines = [f"{json.dumps(query)}: {json.dumps(fetch_records(connection, query))}" for query in queries]
    (output_directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write_fixture(Path(__file__).resolve().with_name(f"results_{sys.argv[1]}"))
