"""Declares `mine forecast`, which predicts the future periods of a measure."""

from functools import partial

from dmql.mining.forecasting.charts import FORECAST_CHARTS
from dmql.mining.forecasting.operators import plan_forecast
from dmql.mining.forecasting.spec import HORIZON, INTERVAL, METHODS, MineForecast
from dmql.mining.time_series.spec import SEASON, bind_time_series
from dmql.task import Task

FORECAST_TASK = Task(
    "forecast",
    summary="the next periods of a time series, with intervals",
    example="mine forecast from sales analyze sum(quantity * price) over date generalize date to month",
    measures=("period", "forecast", "lower", "upper"),
    extra_examples=("forecast sales per item generalize date to week with horizon 4 interval 80%",),
    bind=partial(bind_time_series, MineForecast),
    plan=plan_forecast,
    clauses=frozenset({"analyze", "over", "per", "group by", "generalize"}),
    task_options=(HORIZON, INTERVAL, SEASON),
    methods=dict.fromkeys(METHODS, ()),
    charts=FORECAST_CHARTS,
)
