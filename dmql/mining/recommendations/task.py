"""Declares the `mine recommendations` task."""

from dataclasses import replace

from dmql.common.result_table import ResultTable
from dmql.mining.recommendations.export import NEIGHBOR_FORMAT, build_recommendation_query, restore_recommendations
from dmql.mining.recommendations.scoring import plan_scoring
from dmql.mining.recommendations.training import bind_recommendations, plan_training
from dmql.rendering.charts import builders
from dmql.rendering.charts.spec import Chart, ChartRegistry
from dmql.task import ModelFormat, Task


def _build_bar_chart(table: ResultTable) -> Chart:
    sides = ("item", "recommendation")
    title = "Recommendations by score"
    return builders.build_bar_chart(replace(table, implication=sides), sides, "score", title=title, noun="pair")


RECOMMENDATIONS_TASK = Task(
    "recommendations",
    summary="the items to recommend beside each item, as a model that completes baskets",
    example="mine recommendations from sales of item per order_id",
    measures=("score",),
    extra_examples=(
        "mine recommendations as model from sales",
        "predict model from (values ('pasta'), ('bread')) cart(item) top 3",
    ),
    bind=bind_recommendations,
    plan=plan_training,
    clauses=frozenset({"of", "per", "per row", "group by", "generalize", "excluding"}),
    score=plan_scoring,
    is_top_per_basket=True,
    model_format=ModelFormat(restore_recommendations, build_recommendation_query, NEIGHBOR_FORMAT.serialize),
    charts=ChartRegistry({"bar chart": _build_bar_chart}, _build_bar_chart),
)
