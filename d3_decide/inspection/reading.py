"""Reads and checks an ONNX file. The only module here that needs the onnx package."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from d3_decide.errors import ModelError, missing_extra
from d3_decide.inspection.structure import Graph, Node, OnnxFile, Weight
from d3_decide.store.digests import lfs_fault

try:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from onnx import helper, numpy_helper
except ModuleNotFoundError as error:
    raise missing_extra("convert", "Inspecting a graph") from error

_STANDARD_DOMAIN = "ai.onnx"
_MOST_VALUES_SHOWN = 8
_DTYPES: dict[int, str] = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
_DTYPES |= {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4e2m1": 4, "float6e2m3": 6, "float6e3m2": 6}


def read(path: Path) -> OnnxFile:
    model = _parse(path)
    try:
        opsets = {_text(opset.domain) or _STANDARD_DOMAIN: opset.version for opset in model.opset_import}
        producer = f"{_text(model.producer_name)} {_text(model.producer_version)}".strip()
        functions = [_function(function) for function in model.functions]
        return OnnxFile(path, producer, model.ir_version, opsets, _graph(model.graph), functions)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path} is a damaged ONNX file ({type(error).__name__}: {error})") from error


def checker_fault(path: Path) -> str | None:
    """What the ONNX checker, with strict shape inference, has against the file."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())
    return None


def _parse(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"{path} is not an ONNX file: those are under 2 GiB. If it holds weights, give their graph")
    if fault := lfs_fault(path):
        raise ModelError(f"{path} {fault}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX file, or is cut short or damaged") from None
    # A file cut between two fields still parses. The opsets follow the graph, and IR versions from 3 on need them.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise ModelError(f"{path} is not an ONNX file, or is cut short: it lacks a graph or its opsets")
    return model


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a name that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _qualified(domain: str, name: str) -> str:
    return _text(name) if domain in ("", _STANDARD_DOMAIN) else f"{_text(domain)}.{_text(name)}"


def _graph(graph: onnx.GraphProto) -> Graph:
    def typed(values: Iterable[onnx.ValueInfoProto]) -> dict[str, str]:
        return {_text(value.name): _type(value.type) for value in values}

    weights = [_weight(tensor) for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))]
    return Graph(_text(graph.name), typed(graph.input), typed(graph.output), weights, list(map(_node, graph.node)))


def _function(function: onnx.FunctionProto) -> Graph:
    inputs, outputs = (dict.fromkeys(map(_text, names), "?") for names in (function.input, function.output))
    return Graph(_qualified(function.domain, function.name), inputs, outputs, [], list(map(_node, function.node)))


def _node(node: onnx.NodeProto) -> Node:
    inputs, outputs = list(map(_text, node.input)), list(map(_text, node.output))
    found = Node(_text(node.name), _qualified(node.domain, node.op_type), inputs, outputs, {}, [], {})
    for attribute in node.attribute:
        name = _text(attribute.name)
        if attribute.ref_attr_name:
            found.attributes[name] = f"@{_text(attribute.ref_attr_name)}"
        elif attribute.type == attribute.GRAPH:
            found.subgraphs[name] = _graph(attribute.g)
        elif attribute.type == attribute.GRAPHS:
            found.subgraphs.update({f"{name}[{n}]": _graph(graph) for n, graph in enumerate(attribute.graphs)})
        else:
            found.attributes[name] = _attribute(helper.get_attribute_value(attribute))
            found.weights.extend(map(_weight, [attribute.t] if attribute.HasField("t") else attribute.tensors))
    return found


def _attribute(value: Any) -> str:
    match value:
        case list():
            rest = [f"... {len(value):,} in all"] if len(value) > _MOST_VALUES_SHOWN else []
            return f"[{', '.join([*map(_attribute, value[:_MOST_VALUES_SHOWN]), *rest])}]"
        case onnx.TensorProto():
            return str(_weight(value))
        case onnx.SparseTensorProto():
            return f"sparse {_weight(value.values)}"
        case onnx.TypeProto():
            return _type(value)
        case bytes():
            return repr(_text(value[:200])) + ("..." if len(value) > 200 else "")
        case float():
            return f"{value:.7g}"
    return str(value)


def _type(type_: onnx.TypeProto) -> str:
    match kind := type_.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(type_, kind)
            sizes = (d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or "?" for d in tensor.shape.dim)
            shape = ", ".join(map(str, sizes)) if tensor.HasField("shape") else "..."
            return f"{_dtype(tensor.elem_type)}[{shape}]"
        case "sequence_type" | "optional_type":
            return f"{kind.removesuffix('_type')} of {_type(getattr(type_, kind).elem_type)}"
        case "map_type":
            return f"map from {_dtype(type_.map_type.key_type)} to {_type(type_.map_type.value_type)}"
    return "?"


def _dtype(number: int) -> str:
    return _DTYPES.get(number, f"type{number}")


def _weight(tensor: onnx.TensorProto) -> Weight:
    count, dtype = math.prod(tensor.dims), _dtype(tensor.data_type)
    is_external = tensor.data_location == tensor.EXTERNAL
    place = {entry.key: _text(entry.value) for entry in tensor.external_data} if is_external else {}
    values = None
    if tensor.data_type not in helper.get_all_tensor_dtypes():  # from a later ONNX
        size = int(place.get("length", len(tensor.raw_data)))
    elif dtype == "string":
        size = sum(map(len, tensor.string_data))
    else:
        bits = _PACKED_BITS.get(dtype, 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
        size = (count * bits + 7) // 8
        if not is_external and count <= _MOST_VALUES_SHOWN:
            values = _attribute(numpy_helper.to_array(tensor).ravel().tolist())
    file = place.get("location", "") if is_external else None
    return Weight(_text(tensor.name), dtype, tuple(tensor.dims), size, file, int(place.get("offset", 0)), values)
