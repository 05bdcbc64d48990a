"""Maps each mining kind to its task and its views, importing the module on first use because some imports are slow."""

from collections.abc import Callable

from dmql.common.result_table import ResultTable
from dmql.errors import Span, make_name_error
from dmql.rendering.presentation import Presentation, TextView
lazy from dmql.mining.associations.task import ASSOCIATIONS_TASK, ITEMSETS_TASK
lazy from dmql.mining.changes.task import CHANGES_TASK
lazy from dmql.mining.characterization.task import CHARACTERISTICS_TASK, COMPARISON_TASK, RELEVANCE_TASK
lazy from dmql.mining.clustering.task import CLUSTERS_TASK
lazy from dmql.mining.correlations.task import CORRELATIONS_TASK
lazy from dmql.mining.dependencies.task import DEPENDENCIES_TASK
lazy from dmql.mining.forecasting.task import FORECAST_TASK
lazy from dmql.mining.outliers.task import OUTLIERS_TASK
lazy from dmql.mining.profiling.task import PROFILE_TASK
lazy from dmql.mining.recommendations.task import RECOMMENDATIONS_TASK
lazy from dmql.mining.rough_sets.approximations import APPROXIMATIONS_TASK
lazy from dmql.mining.rough_sets.reducts import REDUCTS_TASK
lazy from dmql.mining.sequences.task import SEQUENCES_TASK
lazy from dmql.mining.subgroups.task import SUBGROUPS_TASK
lazy from dmql.mining.summary.task import STATISTICS_TASK
lazy from dmql.mining.supervised.charts import SCORING_CHARTS
lazy from dmql.mining.supervised.task import CLASSIFICATION_TASK, PREDICTION_TASK
lazy from dmql.mining.text.terms import TERMS_TASK
lazy from dmql.mining.text.topics import TOPICS_TASK
lazy from dmql.mining.time_series.task import TRENDS_TASK
lazy from dmql.olap.crosstab import CUBE_VIEWS
lazy from dmql.rendering.charts.inference import CUBE_CHARTS
lazy from dmql.task import Task

_TASK_LOADERS: dict[str, Callable[[], Task]] = {
    "associations": lambda: ASSOCIATIONS_TASK,
    "itemsets": lambda: ITEMSETS_TASK,
    "recommendations": lambda: RECOMMENDATIONS_TASK,
    "characteristics": lambda: CHARACTERISTICS_TASK,
    "comparison": lambda: COMPARISON_TASK,
    "relevance": lambda: RELEVANCE_TASK,
    "statistics": lambda: STATISTICS_TASK,
    "profile": lambda: PROFILE_TASK,
    "correlations": lambda: CORRELATIONS_TASK,
    "dependencies": lambda: DEPENDENCIES_TASK,
    "classification": lambda: CLASSIFICATION_TASK,
    "prediction": lambda: PREDICTION_TASK,
    "clusters": lambda: CLUSTERS_TASK,
    "outliers": lambda: OUTLIERS_TASK,
    "trends": lambda: TRENDS_TASK,
    "forecast": lambda: FORECAST_TASK,
    "changes": lambda: CHANGES_TASK,
    "subgroups": lambda: SUBGROUPS_TASK,
    "sequences": lambda: SEQUENCES_TASK,
    "terms": lambda: TERMS_TASK,
    "topics": lambda: TOPICS_TASK,
    "reducts": lambda: REDUCTS_TASK,
    "approximations": lambda: APPROXIMATIONS_TASK,
}
KINDS = tuple(_TASK_LOADERS)
# Suggestions for common synonyms, for which fuzzy matching finds the wrong kind or none.
KIND_SYNONYMS = {
    "rules": "associations",
    "patterns": "itemsets",
    "anomalies": "outliers",
    "segments": "clusters",
    "tree": "classification",
    "words": "terms",
    "keywords": "terms",
}


def find_task(kind: str, span: Span | None = None) -> Task:
    if kind.lower() not in _TASK_LOADERS:
        error = make_name_error("mining task", kind, KINDS, span)
        if suggestion := KIND_SYNONYMS.get(kind.lower()):
            error.hint = f"did you mean `{suggestion}`?"
        raise error
    return _TASK_LOADERS[kind.lower()]()


def build_presentation(table: ResultTable) -> Presentation:
    """Pair `table` with the views and charts of its `kind`."""
    match table.kind:
        case "plan":
            return Presentation(table, {"text": lambda plan: TextView(tuple(plan.data["plan"].to_pylist()))})
        case "cube":
            return Presentation(table, CUBE_VIEWS, CUBE_CHARTS)
        case "predict" | "evaluate":
            return Presentation(table, {}, SCORING_CHARTS[table.kind])
        case kind if kind in KINDS:
            task = find_task(kind)
            return Presentation(table, task.views, task.charts)
    return Presentation(table)
