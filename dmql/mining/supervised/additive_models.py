"""Defines the data of `logistic`, `forest`, `boosting` and `auto`: models whose margins are sums.

A margin is a bias, plus a weighted sum of encoded inputs, plus one leaf value from each of its trees. Regression has
one margin, the prediction. Two classes have one, the log odds of the second class. More classes have one each, and
softmax gives their probabilities. A blend is such a model too, with its weights multiplied into the parameters.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct

from dmql.logical.options import Option, make_integer_parser
from dmql.mining.supervised import encodings, estimator
from dmql.mining.supervised.encodings import FeatureEncoding
from dmql.mining.supervised.estimator import FittedModel, ModelSchema

MAX_TREES = Option[int | None](
    "max_trees", make_integer_parser(1, 10_000), None, "the maximum boosting rounds (300), or a forest's trees (100)"
)


class TreeInput(Struct, frozen=True):
    attribute: str
    categories: tuple[str, ...] | None = None
    """None for a numeric attribute. A value that is not listed is treated as missing."""


class EnsembleTree(Struct, frozen=True, gc=False):
    """A binary tree as sequences by node. Its n splits come first, and a parent precedes its children."""

    margin_index: int
    input_indices: tuple[int, ...]
    tests: tuple[float | tuple[int, ...], ...]
    """A row goes left if its number is at most this threshold, or its category index is in this tuple."""
    missing_goes_left: tuple[bool, ...]
    left_children: tuple[int, ...]
    right_children: tuple[int, ...]
    values: tuple[float, ...]
    """One for each of the 2n + 1 nodes. A split has the mean leaf value of its training rows."""


class AdditiveModel(FittedModel, frozen=True, weakref=True):
    biases: tuple[float, ...]
    """One per margin."""
    inputs: tuple[FeatureEncoding, ...]
    weights: tuple[tuple[float, ...], ...]
    """Indexed by margin and encoded input."""
    tree_inputs: tuple[TreeInput, ...] = ()
    trees: tuple[EnsembleTree, ...] = ()


class LogisticModel(AdditiveModel, frozen=True):
    """Has no trees. The most frequent value of a categorical attribute is the reference level, with weight 0."""

    counts: tuple[int, ...] = ()
    """The number of training rows, followed by the number with a value for each encoded input."""


class CandidateScore(Struct, frozen=True):
    name: str
    score: float
    """The log loss or RMSE on the rows of the inner validation."""
    weight: float | None = None
    """Its coefficient in the blend; None for the blend itself."""


class Ensemble(AdditiveModel, frozen=True):
    candidates: tuple[CandidateScore, ...] = ()


def count_margins(class_count: int) -> int:
    return class_count if class_count > 2 else 1


@estimator.list_attributes.register
def _list_attributes(model: AdditiveModel) -> Collection[str]:
    return dict.fromkeys(source.attribute for sources in (model.tree_inputs, model.inputs) for source in sources)


@estimator.compute_model_metrics.register
def _compute_metrics(model: AdditiveModel) -> Mapping[str, float]:
    leaf_count = sum(len(tree.tests) + 1 for tree in model.trees)
    return {"trees": len(model.trees), "leaves": leaf_count} if model.trees else {}


@estimator.is_valid_model.register
def _is_valid_model(model: AdditiveModel, schema: ModelSchema) -> bool:
    input_count = encodings.count_inputs(model.inputs)
    return (
        len(model.biases) == len(model.weights) == count_margins(len(schema.classes))
        and all(len(weights) == input_count for weights in model.weights)
        and (not isinstance(model, LogisticModel) or len(model.counts) == input_count + 1)
        and encodings.has_valid_encodings(model.inputs, schema)
        and all(schema.is_categorical(item.attribute) == (item.categories is not None) for item in model.tree_inputs)
        and all(_is_valid_tree(tree, model) for tree in model.trees)
    )


def _is_valid_tree(tree: EnsembleTree, model: AdditiveModel) -> bool:
    """The scoring kernel has no bounds checks, so every index is checked here."""
    split_count, left, right = len(tree.tests), tree.left_children, tree.right_children
    if {len(tree.input_indices), len(tree.missing_goes_left), len(left), len(right)} != {split_count}:
        return False
    for node, (index, test) in enumerate(zip(tree.input_indices, tree.tests, strict=True)):
        if not (0 <= index < len(model.tree_inputs) and left[node] > node < right[node]):
            return False
        categories = model.tree_inputs[index].categories
        if isinstance(test, tuple) != (categories is not None):
            return False
        if isinstance(test, tuple) and not all(0 <= category < len(categories or ()) for category in test):
            return False
    is_tree = sorted(left + right) == list(range(1, len(tree.values)))
    return split_count > 0 and is_tree and 0 <= tree.margin_index < len(model.biases)
