"""The text network, written once against a kernel set. Activations are [batch, tokens, width]."""

from collections.abc import Sequence

import numpy as np

from d3_export.checkpoint import READOUT, Checkpoint
from d3_export.config import FULL, TextConfig
from d3_export.graph import Value
from d3_export.kernels.base import DecoderKernels
from d3_export.parameters import DeltaRule, Heads, Linear, Norm, Parameter
from d3_export.safetensors import Floats


def build_decoder(checkpoint: Checkpoint, kernels: DecoderKernels) -> None:
    """Embeddings and positions in, the 255 code logits of each prompt out."""
    layers = [_Layer(checkpoint, kernels, index) for index in range(len(checkpoint.text.layer_types))]
    # Up to the first full attention, a token depends only on those before it, so prompts can share that work.
    shared = next(index for index, layer in enumerate(layers) if layer.is_full or layer.is_last)
    with kernels.graph.scope("input"):
        kernels.attention_mode = checkpoint.decision.attention_mode
        x, angles = kernels.decoder_inputs(checkpoint.text.hidden_size, rotary_frequencies(checkpoint.text))
        rotation = kernels.rotation(angles)
    for layer in layers[:shared]:
        with kernels.graph.scope(layer.name):
            x = kernels.by_rows(layer.add_mlp, layer.add_mixer(x, *rotation))
    for layer in layers[shared:]:
        with kernels.graph.scope(layer.name):
            x = kernels.offer_states(x) if layer.is_last else x
            projected = layer.project(x, rotation) if layer is layers[shared] and not layer.is_last else ()
            x = kernels.by_rows(layer.add_mlp, kernels.per_prompt(layer.add_mixer, x, *rotation, *projected))
    with kernels.graph.scope("readout"):
        readout, norm = Linear(checkpoint.parameter(READOUT)), _text_norm(checkpoint, "language_model.norm")
        exact = kernels.products.in_fp32()
        x = kernels.offer_last_state(exact.normalise(kernels.products.widen(x), norm))
        kernels.decoder_output(exact.product(x, readout))


def rotary_frequencies(config: TextConfig) -> Floats:
    """[3, pairs]. A token's angles are its (time, row, column) position times this; each column has one entry."""
    pairs = np.arange(config.rotary_dim // 2)
    # Rounded as transformers rounds them: one unit in the last place shows at positions in the thousands.
    exponents = (2 * pairs).astype(np.float32) / np.float32(config.rotary_dim)
    frequencies = np.float32(1) / (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    axes = np.where(pairs // 3 < np.array(config.mrope_section)[pairs % 3], pairs % 3, 0)
    table = np.zeros((3, len(pairs)), np.float32)
    table[axes, pairs] = frequencies
    return table


def _text_norm(checkpoint: Checkpoint, name: str) -> Norm:
    weight = checkpoint.parameter(f"{name}.weight").derive("plus_one", lambda values: values + np.float32(1))
    return Norm(weight, checkpoint.text.rms_norm_eps)


class _Layer:
    def __init__(self, checkpoint: Checkpoint, kernels: DecoderKernels, index: int) -> None:
        self._checkpoint, self._kernels, self._config = checkpoint, kernels, checkpoint.text
        self.name = f"layers.{index}"
        self.is_full = self._config.layer_types[index] == FULL
        self.is_last = index == len(self._config.layer_types) - 1
        self._mixer = "attention" if self.is_full else "delta_rule"
        self._heads = Heads(self._config.num_attention_heads, self._config.num_key_value_heads, self._config.head_dim)

    def project(self, x: Value, rotation: tuple[Value, Value]) -> Sequence[Value]:
        """The inputs of attention or of the delta rule. They are computed token by token, so prompts can share them."""
        with self._kernels.graph.scope(self._mixer):
            norm = self._norm("input_layernorm")
            if self.is_full:
                return self._project_attention(x, norm, rotation)
            names = ("qkv", "z", "a", "b")
            linears = [self._linear(f"linear_attn.in_proj_{name}", sensitive=name in ("a", "b")) for name in names]
            return self._kernels.products.project(x, norm, linears)

    def add_mixer(self, x: Value, cos: Value, sin: Value, *already_projected: Value) -> Value:
        """`x` plus attention or the delta rule; from the last layer, only each prompt's last token."""
        kernels, graph = self._kernels, self._kernels.graph
        projected = already_projected or self.project(x, (cos, sin))
        with graph.scope(self._mixer):
            if self.is_full:
                query, key, value, gate = projected
                attend = kernels.attend_last if self.is_last else kernels.attend
                mixed = graph.op("Mul", attend(query, key, value, self._heads), graph.op("Sigmoid", gate))
            else:
                mixed = kernels.delta_rule(self._delta_rule(), *projected)
                mixed = kernels.last_rows(mixed) if self.is_last else mixed
            output = self._linear("self_attn.o_proj" if self.is_full else "linear_attn.out_proj")
            return kernels.products.add_product(kernels.last_rows(x) if self.is_last else x, mixed, output)

    def add_mlp(self, x: Value) -> Value:
        kernels, linears = self._kernels, [self._linear(f"mlp.{name}_proj") for name in ("gate", "up", "down")]
        with kernels.graph.scope("mlp"):
            return kernels.products.add_gated_mlp(x, self._norm("post_attention_layernorm"), linears, kernels.silu)

    def _project_attention(self, x: Value, norm: Norm, rotation: tuple[Value, Value]) -> list[Value]:
        kernels, heads = self._kernels, self._heads
        both = self._linear("self_attn.q_proj")  # within each head: its query, then its gate
        query_linears = [both.part(name, index, 2, heads.queries) for index, name in enumerate(("query", "gate"))]
        key_value_linears = [self._linear("self_attn.k_proj"), self._linear("self_attn.v_proj")]
        query_rotation = rotation
        if self.is_last:
            query, gate = kernels.products.project(kernels.last_rows(x), norm, query_linears)
            key, value = kernels.products.project(x, norm, key_value_linears)
            query_rotation = (kernels.last_rows(rotation[0]), kernels.last_rows(rotation[1]))
        else:
            query, gate, key, value = kernels.products.project(x, norm, query_linears + key_value_linears)
        query = kernels.head_norm(query, self._norm("self_attn.q_norm"), heads.queries)
        key = kernels.head_norm(key, self._norm("self_attn.k_norm"), heads.keys)
        query = kernels.rotate(query, query_rotation, heads.queries, heads.size, self._config.rotary_dim)
        key = kernels.rotate(key, rotation, heads.keys, heads.size, self._config.rotary_dim)
        return [query, key, value, gate]

    def _delta_rule(self) -> DeltaRule:
        config = self._config
        return DeltaRule(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            convolution=self._parameter("linear_attn.conv1d.weight"),
            a_log=self._parameter("linear_attn.A_log"),
            dt_bias=self._parameter("linear_attn.dt_bias"),
            norm=Norm(self._parameter("linear_attn.norm.weight"), config.rms_norm_eps),  # scales by w, not 1 + w
        )

    def _parameter(self, name: str) -> Parameter:
        return self._checkpoint.parameter(f"language_model.{self.name}.{name}")

    def _linear(self, name: str, sensitive: bool = False) -> Linear:
        # Most of the last layer runs on one token a prompt: fp32 is cheap there, and errors reach the logits directly.
        on_last_token = self.is_last and "in_proj" not in name and "k_proj" not in name
        return Linear(self._parameter(f"{name}.weight"), sensitive=sensitive or on_last_token)

    def _norm(self, name: str) -> Norm:
        return _text_norm(self._checkpoint, f"language_model.{self.name}.{name}")
