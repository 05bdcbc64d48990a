"""Declares `mine changes`, which explains the change of a measure between two periods or two sets of rows."""

from dmql.mining.changes.charts import CHANGE_CHARTS
from dmql.mining.changes.operators import plan_changes
from dmql.mining.changes.spec import MAX_LENGTH, bind_changes
from dmql.task import Task

CHANGES_TASK = Task(
    "changes",
    summary="where the change of a measure comes from",
    example="mine changes from sales analyze sum(quantity * price) in relevance to item generalize date to year",
    measures=("before", "after", "difference", "contribution", "unexpected_difference"),
    extra_examples=(
        "mine changes from loans analyze avg(interest_rate) for bad where outcome = 'default' versus others",
    ),
    bind=bind_changes,
    plan=plan_changes,
    clauses=frozenset({"in relevance to", "analyze", "over", "generalize", "versus"}),
    task_options=(MAX_LENGTH,),
    charts=CHANGE_CHARTS,
)
