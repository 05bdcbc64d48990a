"""Declares the `characterize`, `compare` and `mine relevance` tasks."""

from dataclasses import replace

from dmql.mining.characterization import spec
from dmql.mining.characterization.charts import DESCRIPTION_CHARTS, RELEVANCE_CHARTS
from dmql.mining.characterization.operators import plan_description, plan_relevance
from dmql.mining.characterization.views import build_crosstab_view, build_rules_view
from dmql.mining.related_tables import add_related_tables
from dmql.task import Task

CHARACTERISTICS_TASK = Task(
    "characteristics",
    summary="a class, generalized by attribute-oriented induction",
    example="characterize graduates generalize gpa",
    measures=("count", "t_weight"),
    extra_examples=("characterize sales in relevance to item, date display as crosstab",),
    bind=spec.bind_description,
    plan=plan_description,
    clauses=frozenset({"in relevance to", "generalize", "analyze"}),
    task_options=(spec.ATTRIBUTE, spec.RELATION, spec.NOISE, spec.RELEVANCE),
    has_measure_list=True,
    navigator=spec.DescriptionNavigator(),
    views={"rules": build_rules_view, "crosstab": build_crosstab_view},
    charts=DESCRIPTION_CHARTS,
)
COMPARISON_TASK = replace(
    CHARACTERISTICS_TASK,
    kind="comparison",
    summary="generalized rows that discriminate between classes",
    example="compare students by gender",
    measures=("count", *spec.WEIGHTS),
    extra_examples=("compare graduates versus undergraduates in relevance to gpa display as rules",),
    clauses=CHARACTERISTICS_TASK.clauses | {"by", "versus", "group by"},
)
_RELEVANCE_TASK = Task(
    "relevance",
    summary="attributes ranked by information gain for a class",
    example="mine relevance from students analyze status",
    measures=("gain", "gain_ratio", "gini", "relevant"),
    bind=spec.bind_relevance,
    plan=plan_relevance,
    clauses=CHARACTERISTICS_TASK.clauses | {"by"},
    task_options=(spec.ATTRIBUTE, spec.RELEVANCE),
    charts=RELEVANCE_CHARTS,
)
RELEVANCE_TASK = add_related_tables(_RELEVANCE_TASK)
