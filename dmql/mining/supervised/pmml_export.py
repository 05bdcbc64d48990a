"""Writes a classifier or a regression model as PMML 4.4, with the predictions and probabilities of `predict`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import singledispatch
from xml.etree.ElementTree import Element

from dmql.errors import Error
from dmql.mining.rough_sets.classifier import RoughRules
from dmql.mining.scoring import pmml_document
from dmql.mining.scoring.formula_export import reject_tokenizer
from dmql.mining.scoring.pmml_document import (
    Field,
    Operand,
    PmmlDocument,
    Scalar,
    apply_function,
    describe_field,
    make_element,
)
from dmql.mining.scoring.pmml_inputs import derive_attributes
from dmql.mining.scoring.query_builder import Label
from dmql.mining.supervised import naive_bayes
from dmql.mining.supervised.additive_models import AdditiveModel, EnsembleTree
from dmql.mining.supervised.encodings import FeatureEncoding, ScaledEncoding
from dmql.mining.supervised.estimator import FittedModel
from dmql.mining.supervised.linear import LinearModel
from dmql.mining.supervised.mlp import NeuralNetwork
from dmql.mining.supervised.model import decode_model
from dmql.mining.supervised.naive_bayes import CategoricalLikelihood, GaussianLikelihood, NaiveBayes
from dmql.mining.supervised.option_tree import OptionTree
from dmql.mining.supervised.rule_conditions import Condition
from dmql.mining.supervised.trees import DecisionNode, DecisionTree, build_structure

type _LinearFunction = tuple[float, Sequence[tuple[Field, float]]]
"""An intercept, and fields with their coefficients."""


@dataclass(frozen=True)
class _ModelWriter:
    document: PmmlDocument
    attributes: dict[str, Field]
    target: Field
    classes: tuple[Label, ...]

    def make_model(
        self, tag: str, *content: Element, is_margin: bool = False, inputs: Sequence[Field] = (), **attributes: Scalar
    ) -> Element:
        """Return a model of the target or, with `is_margin`, of an intermediate number. It reads `inputs` if given."""
        fields = [make_element("MiningField", name=field.name) for field in inputs or self.document.inputs]
        fields += [] if is_margin else [make_element("MiningField", name=self.target.name, usageType="target")]
        attributes["functionName"] = "classification" if self.classes and not is_margin else "regression"
        model = make_element(tag, make_element("MiningSchema", *fields), *content)
        model.attrib |= {name: pmml_document.format_scalar(value) for name, value in attributes.items()}
        return model


def build_pmml(text: str) -> bytes:
    model = decode_model(text)
    reject_tokenizer(model.input_schema, "PMML")
    classes, document = model.classes, PmmlDocument(column.name for column in model.input_schema.columns)
    data_type = "integer" if classes and type(classes[0]) is int else pmml_document.get_data_type((*classes, 0)[0])
    prediction = document.reserve_field("prediction", data_type)
    outputs = [describe_field("OutputField", prediction, feature="predictedValue")]
    for label in classes:
        field = document.reserve_field(f"probability({pmml_document.format_scalar(label)})")
        outputs.append(describe_field("OutputField", field, feature="probability", value=label))
    target = document.reserve_field(model.schema.target, data_type)
    writer = _ModelWriter(document, derive_attributes(model.input_schema, document), target, classes)
    fitted = DecisionTree((DecisionNode(1, (1,)),), False) if len(classes) == 1 else model.fitted
    element = _write_model(fitted, writer)
    element.insert(1, make_element("Output", *outputs))
    values = [make_element("Value", value=label) for label in classes]
    optype = "categorical" if classes else "continuous"
    return document.serialize(describe_field("DataField", target, *values, optype=optype), element)


@singledispatch
def _write_model(model: FittedModel, writer: _ModelWriter) -> Element:
    raise Error("this kind of model has no translation to PMML", hint="export it as .sql or .json")


@_write_model.register
def _write_tree(tree: DecisionTree, writer: _ModelWriter) -> Element:
    if tree.distributes_missing and tree.nodes[1:]:
        return _write_distributing_tree(tree, writer)
    nodes: list[Element] = []
    for node in tree.nodes:
        nodes.append(_make_node([node.condition] if node.condition else [], node.count, node.value, writer))
        if node.condition:
            nodes[node.parent].append(nodes[-1])
    return writer.make_model("TreeModel", nodes[0], noTrueChildStrategy="returnLastPrediction")


def _write_distributing_tree(tree: DecisionTree, writer: _ModelWriter) -> Element:
    """Derive the fraction of a row that reaches each node. PMML's own strategy gives confidences, not probabilities."""
    structure = build_structure(tree)
    outputs = ([value / (sum(node.value) if writer.classes else 1) for value in node.value] for node in tree.nodes)
    fractions = {0: writer.document.derive_field("fraction", 1)}
    for index, condition in structure.conditions.items():
        parent, field = tree.nodes[index].parent, writer.attributes[condition.attribute]
        siblings = structure.children[parent]
        if_missing = structure.counts[index] / sum(structure.counts[sibling] for sibling in siblings)
        if any(structure.conditions[sibling].includes_missing for sibling in siblings):
            if_missing = float(condition.includes_missing)
        factor = apply_function(
            "if", apply_function("isMissing", field), if_missing, _build_indicator(condition, field)
        )
        fractions[index] = writer.document.derive_field("fraction", apply_function("*", fractions[parent], factor))
    margins = [
        (values[0], [(fractions[i], values[i] - values[tree.nodes[i].parent]) for i in structure.conditions])
        for values in zip(*outputs, strict=True)
    ]
    return _write_regression(margins, writer, normalization="simplemax")


def _build_indicator(condition: Condition, field: Field) -> Operand:
    """Return an expression that is 1 if `condition` holds for a value that is not missing, else 0."""
    if condition.values is not None:
        return pmml_document.build_lookup(field, dict.fromkeys(condition.values, 1), 0) if condition.values else 0
    indicator: Operand = 1
    for function, bound in (("greaterThan", condition.above), ("lessOrEqual", condition.at_most)):
        if bound is not None:
            indicator = apply_function("if", apply_function(function, field, bound), indicator, 0)
    return indicator


@_write_model.register
def _write_option_tree(model: OptionTree, writer: _ModelWriter) -> Element:
    trees = [_write_tree(member.tree, writer) for member in model.members]
    weights = [member.weight for member in model.members]
    return writer.make_model("MiningModel", _make_segmentation("weightedAverage", trees, weights))


@_write_model.register
def _write_rules(model: RoughRules, writer: _ModelWriter) -> Element:
    """A decision list is a tree of depth 1, since a row takes the first child whose predicate is true."""
    root = _make_node([], sum(model.class_counts), model.class_counts, writer)
    root.extend(_make_node(rule.conditions, sum(rule.counts), rule.counts, writer) for rule in model.rules)
    return writer.make_model("TreeModel", root, noTrueChildStrategy="returnLastPrediction")


def _make_node(conditions: Sequence[Condition], count: float, values: Sequence[float], writer: _ModelWriter) -> Element:
    predicate = _combine_predicates(
        "and", [_make_predicate(test, writer.attributes[test.attribute]) for test in conditions]
    )
    score = writer.classes[values.index(max(values))] if writer.classes else values[0]
    node = make_element("Node", predicate, score=score, recordCount=count)
    for label, weight in zip(writer.classes, values, strict=False):
        fraction = weight / sum(values)
        node.append(
            make_element(
                "ScoreDistribution",
                value=label,
                recordCount=fraction * count,
                confidence=fraction,
                probability=fraction,
            )
        )
    return node


def _make_predicate(condition: Condition, field: Field) -> Element:
    if condition.values == ():
        return _make_test(field, "isMissing")
    if condition.values:
        predicate = _combine_predicates("or", [_make_test(field, "equal", value) for value in condition.values])
    else:
        bounds = {"greaterThan": condition.above, "lessOrEqual": condition.at_most}
        tests = [_make_test(field, operator, bound) for operator, bound in bounds.items() if bound is not None]
        predicate = _combine_predicates("and", tests or [_make_test(field, "isNotMissing")])
    return _combine_predicates("or", [_make_test(field, "isMissing")] * condition.includes_missing + [predicate])


def _make_test(field: Field, operator: str, value: Scalar | None = None) -> Element:
    return make_element("SimplePredicate", field=field.name, operator=operator, value=value)


def _combine_predicates(operator: str, predicates: Sequence[Element]) -> Element:
    if len(predicates) > 1:
        return make_element("CompoundPredicate", *predicates, booleanOperator=operator)
    return predicates[0] if predicates else make_element("True" if operator == "and" else "False")


@_write_model.register
def _write_linear_model(model: LinearModel, writer: _ModelWriter) -> Element:
    return _write_additive_model(AdditiveModel((model.bias,), model.inputs, (model.weights,)), writer)


@_write_model.register
def _write_additive_model(model: AdditiveModel, writer: _ModelWriter) -> Element:
    """Chain one sum of trees per margin, and a regression that adds the linear terms and gives the outputs."""
    inputs, segments = list(_derive_inputs(model.inputs, writer)), []
    terms = [list(zip(inputs, weights, strict=True)) for weights in model.weights]
    fields, sums = [writer.attributes[source.attribute] for source in model.tree_inputs], []
    for index, source in enumerate(model.tree_inputs):
        if source.categories is not None:
            codes = {category: code for code, category in enumerate(source.categories)}
            lookup = pmml_document.build_lookup(fields[index], codes, -1)
            fields[index] = writer.document.derive_field(f"code({source.attribute})", lookup)
    for index, margin_terms in enumerate(terms):
        if trees := [_write_ensemble_tree(tree, fields, writer) for tree in model.trees if tree.margin_index == index]:
            sums.append(field := writer.document.reserve_field("tree_sum"))
            margin_terms.append((field, 1))
            output = describe_field("OutputField", field, feature="predictedValue", isFinalResult=False)
            content = make_element("Output", output), _make_segmentation("sum", trees)
            segments.append(writer.make_model("MiningModel", *content, is_margin=True))
    regression = _write_regression(list(zip(model.biases, terms, strict=True)), writer, sums)
    return (
        writer.make_model("MiningModel", _make_segmentation("modelChain", [*segments, regression]))
        if sums
        else regression
    )


def _write_ensemble_tree(tree: EnsembleTree, fields: Sequence[Field], writer: _ModelWriter) -> Element:
    nodes = [make_element("Node", make_element("True"), score=value) for value in tree.values]
    for node, (index, test) in enumerate(zip(tree.input_indices, tree.tests, strict=True)):
        field, includes_missing = fields[index], tree.missing_goes_left[node]
        if isinstance(test, tuple):
            codes = [*test, *[-1] * includes_missing]
            array = make_element("Array", text=" ".join(map(str, codes)), type="real", n=len(codes))
            predicate = make_element("SimpleSetPredicate", array, field=field.name, booleanOperator="isIn")
        else:
            predicate = _make_predicate(Condition("", at_most=test, includes_missing=includes_missing), field)
        nodes[tree.left_children[node]][0] = predicate
        nodes[node].extend([nodes[tree.left_children[node]], nodes[tree.right_children[node]]])
    return writer.make_model("TreeModel", nodes[0], is_margin=True)


def _make_segmentation(method: str, models: Sequence[Element], weights: Sequence[float] = ()) -> Element:
    segments = [
        make_element("Segment", make_element("True"), model, id=index + 1, weight=weights[index] if weights else None)
        for index, model in enumerate(models)
    ]
    return make_element("Segmentation", *segments, multipleModelMethod=method)


def _write_regression(
    margins: Sequence[_LinearFunction],
    writer: _ModelWriter,
    inputs: Sequence[Field] = (),
    normalization: str = "softmax",
) -> Element:
    """One margin is the prediction, or the log odds of the second class. `inputs` are outputs of earlier segments."""
    categories, method = writer.classes or (None,), normalization if writer.classes else "none"
    if len(margins) < len(writer.classes):
        margins, categories, method = [*margins, (0, ())], writer.classes[::-1], "logit"
    tables = []
    for (intercept, terms), category in zip(margins, categories, strict=True):
        predictors = (
            make_element("NumericPredictor", name=x.name, coefficient=weight) for x, weight in terms if weight
        )
        tables.append(make_element("RegressionTable", *predictors, intercept=intercept, targetCategory=category))
    fields = [*writer.document.inputs, *inputs]
    return writer.make_model("RegressionModel", *tables, inputs=fields, normalizationMethod=method)


def _derive_inputs(encodings: Sequence[FeatureEncoding], writer: _ModelWriter) -> Iterator[Field]:
    """Yield a field for each scaled or one-hot input, which has its mean for a missing or unseen value."""
    derive_field = writer.document.derive_field
    for encoding in encodings:
        name, field = encoding.attribute, writer.attributes[encoding.attribute]
        if isinstance(encoding, ScaledEncoding):
            shifted = apply_function("-", pmml_document.build_coalesce(field, encoding.mean), encoding.offset)
            yield derive_field(f"scaled({name})", apply_function("/", shifted, encoding.scale))
            continue
        codes = {value: code for code, value in enumerate(encoding.values)}
        code_field = derive_field(f"code({name})", pmml_document.build_lookup(field, codes, -1))
        for (value, code), proportion in zip(codes.items(), encoding.proportions, strict=True):
            indicator = apply_function("if", apply_function("equal", code_field, code), 1, 0)
            is_unknown = apply_function("lessThan", code_field, 0)
            yield derive_field(f"{name}={value}", apply_function("if", is_unknown, proportion, indicator))


@_write_model.register
def _write_naive_bayes(model: NaiveBayes, writer: _ModelWriter) -> Element:
    """Write a softmax of log likelihoods. PMML's own naive Bayes replaces small likelihoods by a threshold."""

    def derive_term(factor: naive_bayes.Likelihood, class_index: int) -> Field:
        field = writer.attributes[factor.attribute]
        if isinstance(factor, CategoricalLikelihood):
            logs = naive_bayes.compute_log_probabilities(factor.counts[class_index], model.smoothing)
            term = pmml_document.build_lookup(field, dict(zip(factor.values, logs, strict=True)), 0)
        else:
            assert isinstance(factor, GaussianLikelihood)
            mean, stddev = factor.means[class_index], factor.stddevs[class_index]
            square = apply_function("pow", apply_function("/", apply_function("-", field, mean), stddev), 2)
            density = apply_function("-", -math.log(stddev), apply_function("/", square, 2))
            term = apply_function("if", apply_function("isMissing", field), 0, density)
        return writer.document.derive_field(f"log_likelihood({factor.attribute})", term)

    logits = []
    for index, prior in enumerate(naive_bayes.compute_log_priors(model)):
        terms = [derive_term(factor, index) for factor in model.likelihoods if model.class_counts[index]]
        logits.append(writer.document.derive_field("logit", apply_function("sum", prior, *terms)))
    # Subtracting the maximum keeps the exponentials from underflowing.
    maximum = writer.document.derive_field("max_logit", apply_function("max", *logits))
    return _write_regression([(0, [(logit, 1), (maximum, -1)]) for logit in logits], writer)


@_write_model.register
def _write_network(model: NeuralNetwork, writer: _ModelWriter) -> Element:
    if not model.inputs:
        return _write_regression([(unit.bias, ()) for unit in model.layers[-1]], writer)

    def wrap_expression(tag: str, expression: Element, is_class: bool = False, **attributes: str) -> Element:
        types = ("categorical", writer.target.data_type) if is_class else ("continuous", "double")
        element = make_element(tag, make_element("DerivedField", expression, optype=types[0], dataType=types[1]))
        element.attrib |= attributes
        return element

    inputs = [make_element("FieldRef", field=field.name) for field in _derive_inputs(model.inputs, writer)]
    sources = [f"0.{index}" for index in range(len(inputs))]
    content = [
        make_element("NeuralInputs", *(wrap_expression("NeuralInput", x, id=sources[i]) for i, x in enumerate(inputs)))
    ]
    for depth, layer in enumerate(model.layers, 1):
        content.append(make_element("NeuralLayer"))
        for index, unit in enumerate(layer):
            pairs = zip(sources, unit.weights, strict=True)
            connections = (Element("Con", {"from": source, "weight": str(weight)}) for source, weight in pairs)
            content[-1].append(make_element("Neuron", *connections, id=f"{depth}.{index}", bias=unit.bias))
        sources = [f"{depth}.{index}" for index in range(len(layer))]
    content[-1].attrib = {
        "activationFunction": "identity",
        "normalizationMethod": "softmax" if writer.classes else "none",
    }
    targets = [make_element("NormDiscrete", field=writer.target.name, value=label) for label in writer.classes]
    outputs = [
        wrap_expression("NeuralOutput", target, is_class=bool(writer.classes), outputNeuron=source)
        for target, source in zip(targets or [make_element("FieldRef", field=writer.target.name)], sources, strict=True)
    ]
    return writer.make_model(
        "NeuralNetwork", *content, make_element("NeuralOutputs", *outputs), activationFunction="logistic"
    )
