"""Declares `mine trends`, which decomposes a measure over time and flags anomalous periods."""

from dmql.mining.time_series.charts import TREND_CHARTS
from dmql.mining.time_series.operators import plan_trends
from dmql.mining.time_series.spec import SEASON, SIGNIFICANCE, bind_trends
from dmql.task import Task

TRENDS_TASK = Task(
    "trends",
    summary="the trend, seasonality and anomalies of a time series",
    example="mine trends from sales analyze sum(quantity * price) over date generalize date to month",
    measures=("period", "value", "trend", "seasonal", "deviation", "unusual"),
    extra_examples=("mine trends from sales per item such that unusual",),
    bind=bind_trends,
    plan=plan_trends,
    clauses=frozenset({"analyze", "over", "per", "group by", "generalize"}),
    task_options=(SEASON, SIGNIFICANCE),
    charts=TREND_CHARTS,
)
