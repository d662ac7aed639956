"""Without a GPU, keeps the CUDA graphs to what has run on one.

Each operator below ran with these attributes, in fp32 and fp16, on the CUDA provider of onnxruntime-gpu 1.32, with
no node on the CPU. Before adding to the table, run `verify/run_all.py --device cuda`.
"""

import onnx
import pytest

from d3_export.convert import convert

PLAIN = "Add Cos Div Identity Less MatMul Max Mul Reshape Sigmoid Sin Sub Where"
SEEN_ON_CUDA = {name: set() for name in PLAIN.split()} | {
    "Attention": {"is_causal", "kv_num_heads", "q_num_heads"},
    "Cast": {"to"},
    "CausalConvWithState": {"activation", "channels_last"},
    "Flatten": {"axis"},
    "FusedMatMul": {"transB"},
    "GatedDeltaNet": {"beta_activation", "gate_activation", "qk_l2_norm"},
    "GatedRMSNorm": {"epsilon"},
    "Gather": {"axis"},
    "Gelu": {"approximate"},
    "LayerNormalization": {"epsilon"},
    "QuickGelu": {"alpha"},
    "RMSNormalization": {"epsilon"},
    "RotaryEmbedding": {"num_heads", "rotary_embedding_dim"},
    "Split": {"axis"},
}
TYPES = {"fp32": {"FLOAT"}, "fp16": {"FLOAT", "FLOAT16"}}


@pytest.mark.parametrize("precision", TYPES)
def test_operators_attributes_and_types_are_those_seen_on_a_gpu(tiny_checkpoint, tmp_path, precision):
    files = [
        graph["file"]
        for graph in convert(tiny_checkpoint, tmp_path, precision=precision)["graphs"]
        if graph["kind"] == "cuda"
    ]
    assert len(files) == 2
    for file in files:
        graph = onnx.load(tmp_path / file, load_external_data=False).graph
        for node in graph.node:
            assert {attribute.name for attribute in node.attribute} <= SEEN_ON_CUDA[node.op_type], node.name
        types = {node.attribute[0].i for node in graph.node if node.op_type == "Cast"}
        types |= {tensor.data_type for tensor in graph.initializer if tensor.name != "embedding_table"}
        assert set(map(onnx.TensorProto.DataType.Name, types)) <= TYPES[precision] | {"INT64"}
