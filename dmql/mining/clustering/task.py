"""Defines `mine clusters`, which groups similar rows and profiles and describes each group."""

from dataclasses import dataclass

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.options import make_integer_parser
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import select_scalar_attributes
from dmql.mining.clustering.charts import CLUSTER_CHARTS
from dmql.mining.clustering.dbscan import MIN_POINTS, RADIUS, FitDbscan, Length
from dmql.mining.clustering.hdbscan import FitHdbscan
from dmql.mining.clustering.hierarchical import LINKAGE, FitAgglomerative, build_tree_view
from dmql.mining.clustering.kmeans import ITERATIONS, RESTARTS, START, FitKMeans
from dmql.mining.clustering.model import MODEL_FORMAT, build_rules_view, plan_assignment
from dmql.mining.clustering.operators import ClusteringOperator, ScaleFeatures
from dmql.mining.clustering.result import ProfileClusters
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import plan_feature_matrix
from dmql.preprocessing.feature_space import SCALE
from dmql.task import Task
lazy from dmql.mining.clustering.distributed_kmeans import plan_distributed_clusters

_MAX_CLUSTERS = 1_000


@dataclass(frozen=True)
class MineClusters(MiningNode):
    attributes: tuple[Attribute, ...]
    cluster_count: int | None
    """None if the method chooses it."""


def bind_clusters(spec: MiningSpec, context: Context) -> MineClusters:
    cluster_count, options = None, spec.options
    if spec.into:
        with attach_span(spec.into.span):
            cluster_count = make_integer_parser(1, _MAX_CLUSTERS)("into", spec.into.value)
        if spec.method in ("dbscan", "hdbscan"):
            hint = f"tune it with {'`radius` and ' * (spec.method == 'dbscan')}`min_points`"
            raise Error(f"{spec.method} finds the number of clusters itself", spec.clauses["into"], hint)
    if initial := options[START]:
        if RESTARTS in options:
            raise Error("`start` cannot be combined with `restarts`", options.spans[RESTARTS.name], "keep one")
        if cluster_count not in (None, len(initial)):
            message = f"`start` gives {format_count(len(initial), 'centroid')} for {cluster_count} clusters"
            raise Error(message, options.spans[START.name])
    return MineClusters(spec.rows, spec, tuple(select_scalar_attributes(spec, context)), cluster_count)


def plan_clusters(node: MineClusters, backend: Backend, context: Context) -> Operator[ResultTable]:
    spec, options = node.spec, node.spec.options
    matrix = plan_feature_matrix(node.attributes, node.input, context, node.input.attributes)
    radius = options[RADIUS]
    space = ScaleFeatures(matrix, spec, options[SCALE], radius.kilometers if isinstance(radius, Length) else None)
    clustering: ClusteringOperator
    if spec.method == "dbscan":
        clustering = FitDbscan(space, spec, radius, options[MIN_POINTS])
    elif spec.method == "hdbscan":
        clustering = FitHdbscan(space, spec, options[MIN_POINTS] if MIN_POINTS in options else None)
    elif spec.method == "hierarchical":
        clustering = FitAgglomerative(space, spec, node.cluster_count, options[LINKAGE])
    else:
        restarts = 1 if START in options else options[RESTARTS]
        clustering = FitKMeans(space, spec, node.cluster_count, restarts, options[ITERATIONS])
    local = ProfileClusters(clustering, spec, node.cluster_count)
    return plan_distributed_clusters(local, node.attributes, context) if backend is Backend.SPARK else local


CLUSTERS_TASK = Task(
    "clusters",
    summary="clusters of similar rows, with their centroids and profiles",
    example="cluster customers into 4",
    measures=("cluster", "size", "share"),
    extra_examples=("cluster customers into 4 using hierarchical display as tree",),
    bind=bind_clusters,
    plan=plan_clusters,
    clauses=frozenset({"in relevance to", "into"}),
    task_options=(SCALE,),
    methods={
        "kmeans": (RESTARTS, ITERATIONS, START),
        "hierarchical": (LINKAGE,),
        "dbscan": (RADIUS, MIN_POINTS),
        "hdbscan": (MIN_POINTS,),
    },
    score=plan_assignment,
    model_format=MODEL_FORMAT,
    views={"rules": build_rules_view, "tree": build_tree_view},
    charts=CLUSTER_CHARTS,
)
