"""A model's random nodes."""

import onnx

from ..models.loading import Model
from ..models.scope import Node, Scope, is_standard

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def with_fixed_seeds(model: Model) -> Model:
    """Random nodes are seeded by their order, so that two models with the same ones draw the same numbers."""
    if not random_nodes(model):
        return model
    model = model.copy()
    for number, node in enumerate(random_nodes(model), 1):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = number if node.op_type == "Dropout" else float(number)
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return model


def random_nodes(model: Model) -> list[Node]:
    found = []
    for scope in Scope.without_shapes(model).walk():
        for node in scope.nodes:
            if is_standard(node, "Dropout") and len(node.input) == 3 and node.input[2]:
                training = scope.constant(node.input[2])
                if training is None or training.any():
                    found.append(node)
            elif is_standard(node, *RANDOM):
                found.append(node)
    return found
