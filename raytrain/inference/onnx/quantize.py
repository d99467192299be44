"""Quantizing an ONNX model to int8, with a scale for each token.

ONNX Runtime's dynamic quantization takes one scale from the whole batch, so an answer depends on the other texts in its
batch. Its static quantization clips what calibration did not see. Scaling each token by its own largest value has
neither fault.
"""

import numpy as np
import onnx
from onnx.helper import make_node, make_opsetid
from onnx.numpy_helper import from_array, to_array

_DOMAIN = "com.microsoft"
_ACTIVATION_LEVELS = 127
_WEIGHT_LEVELS = 63  # with more, a pair of products overflows 16 bits on a CPU without VNNI
_TINY = np.float32(1e-12)
_MIN_TABLE_ROWS = 128


def quantize(model: onnx.ModelProto) -> None:
    """Replace each product with a weight matrix, and each look-up in an embedding table, with its int8 form."""
    graph = model.graph
    stored = {each.name: each for each in graph.initializer}
    matrices = {name for name, each in stored.items() if len(each.dims) == 2 and each.data_type == each.FLOAT}
    constants: dict[str, np.ndarray] = {
        "int8.step": np.array(1 / _ACTIVATION_LEVELS, dtype=np.float32),
        "int8.zero": np.array(128, dtype=np.uint8),
        "int8.tiny": np.array(_TINY),
    }
    nodes = []
    quantized = set()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            values, matrix = node.input
            if values not in quantized:
                nodes += _quantize_tokens(values)
                quantized.add(values)
            weights, scales = _to_int8(to_array(stored[matrix]), 0, _WEIGHT_LEVELS)
            constants |= {f"{matrix}.int8": weights, f"{matrix}.scales": scales[0] / _ACTIVATION_LEVELS}
            inputs = [f"{values}.int8", f"{matrix}.int8", f"{values}.scales", f"{matrix}.scales", "int8.zero"]
            nodes.append(make_node("MatMulIntegerToFloat", inputs, node.output, domain=_DOMAIN))
        elif _looks_up_rows(node) and node.input[0] in matrices and stored[node.input[0]].dims[0] >= _MIN_TABLE_ROWS:
            table, ids = node.input
            constants[f"{table}.rows"], constants[f"{table}.sizes"] = _to_int8(to_array(stored[table]), 1, 127)
            nodes += _look_up(table, ids, node.output[0])
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    tensors = [*stored.values(), *(from_array(value, name) for name, value in constants.items())]
    kept = [each for each in tensors if each.name in used]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    if all(each.domain != _DOMAIN for each in model.opset_import):
        model.opset_import.append(make_opsetid(_DOMAIN, 1))


def _to_int8(matrix: np.ndarray, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(matrix).max(axis=axis, keepdims=True), _TINY) / levels
    return np.round(matrix / scales).astype(np.int8), scales


def _quantize_tokens(values: str) -> list[onnx.NodeProto]:
    return [
        make_node("Abs", [values], [f"{values}.sizes"]),
        make_node("ReduceMax", [f"{values}.sizes"], [f"{values}.largest"], axes=[-1]),
        make_node("Max", [f"{values}.largest", "int8.tiny"], [f"{values}.scales"]),
        make_node("Div", [values, f"{values}.scales"], [f"{values}.unit"]),
        make_node("QuantizeLinear", [f"{values}.unit", "int8.step", "int8.zero"], [f"{values}.int8"]),
    ]


def _looks_up_rows(node: onnx.NodeProto) -> bool:
    return node.op_type == "Gather" and not any(attribute.i for attribute in node.attribute)


def _look_up(table: str, ids: str, output: str) -> list[onnx.NodeProto]:
    return [
        make_node("Gather", [f"{table}.rows", ids], [f"{output}.rows"]),
        make_node("Gather", [f"{table}.sizes", ids], [f"{output}.row_scales"]),
        make_node("Cast", [f"{output}.rows"], [f"{output}.floats"], to=onnx.TensorProto.FLOAT),
        make_node("Mul", [f"{output}.floats", f"{output}.row_scales"], [output]),
    ]
