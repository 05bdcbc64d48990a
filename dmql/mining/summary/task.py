"""Declares `mine statistics`, which `summarize` abbreviates."""

from dmql.mining.summary.charts import STATISTICS_CHARTS
from dmql.mining.summary.operators import plan_statistics
from dmql.mining.summary.result import build_panels
from dmql.mining.summary.spec import INTERPOLATE, UNBIASED, bind_statistics
from dmql.task import Task

STATISTICS_TASK = Task(
    "statistics",
    summary="descriptive statistics of each attribute",
    example="summarize sales",
    measures=("count", "missing", "distinct", "mean", "median", "min", "max", "stddev", "outliers"),
    extra_examples=("summarize students analyze gpa group by gender",),
    bind=bind_statistics,
    plan=plan_statistics,
    clauses=frozenset({"in relevance to", "analyze", "group by", "by", "generalize"}),
    task_options=(UNBIASED, INTERPOLATE),
    views={"summary": build_panels},
    charts=STATISTICS_CHARTS,
)
