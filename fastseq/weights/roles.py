"""Which of a model's linear layers `add_lora` and `quantize` change. Any layer may declare the exceptions inside it."""

from fastseq.layers.affine import Linear
from fastseq.layers.token_table import TokenTable
from fastseq.layers.tree import AnyLayer, matches, walk
from fastseq.layers.weight_lists import own_lists


def declared_layers(model: object, declaration: str) -> dict[str, AnyLayer]:
    """By path, the layers that match the `head_layers` or the `kept_layers` of a layer above them."""
    layers = walk(model)
    patterns = [
        f"{path}.{pattern}".lstrip(".") for path, layer in layers.items() for pattern in getattr(layer, declaration, ())
    ]
    return {path: layer for path, layer in layers.items() if any(matches(path, pattern) for pattern in patterns)}


def linear_layers(model: object) -> dict[str, Linear]:
    """By path, every linear layer that has a matrix of its own."""
    return {path: layer for path, layer in walk(model).items() if isinstance(layer, Linear) and own_lists(layer)[0]}


def _exceptions(model: object) -> dict[str, AnyLayer]:
    return declared_layers(model, "head_layers") | declared_layers(model, "kept_layers")


def vocabulary_layers(model: object) -> dict[str, Linear | TokenTable]:
    """The embeddings, and the output layer of any model that generates."""
    layers = walk(model)
    outputs = {
        id(getattr(layer, "output_layer", None)) for layer in layers.values() if hasattr(layer, "start_decoding")
    }
    found: dict[str, Linear | TokenTable] = {}
    found |= {path: layer for path, layer in layers.items() if isinstance(layer, TokenTable)}
    found |= {path: layer for path, layer in linear_layers(model).items() if id(layer) in outputs}
    exceptions = _exceptions(model)
    return {path: layer for path, layer in found.items() if path not in exceptions}


def inner_layers(model: object) -> dict[str, Linear]:
    """All the other linear layers, which in a Transformer are those of its blocks."""
    others = _exceptions(model) | vocabulary_layers(model)
    return {path: layer for path, layer in linear_layers(model).items() if path not in others}
