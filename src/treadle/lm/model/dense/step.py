"""Runs all layers of a dense transformer in one call from Python, for the sampler.

The layers are written down once, as a program of kernel calls on fixed buffers. A pass then only
fills in its tokens and their paths. The embeddings, the rotary tables, the last norm and the head
stay the model's own.
"""

from collections.abc import Sequence
from typing import Any

import torch

from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.compiled import AttentionOptions, token_paths
from treadle.lm.model.attention.spans import AttentionKind, TokenSpan, round_up
from treadle.lm.model.compiled.layers import find_activation
from treadle.lm.model.compiled.library import kernels_for
from treadle.lm.model.dense.families import FAMILIES, activation_of
from treadle.lm.model.head import head_logits
from treadle.native.products import multiply, zeros_for_left
from treadle.native.program import Program

MIN_TOKENS = 256
MIN_PATH_SLOTS = 2**16


class DenseStep:
    """Computes passes over a tree for one version of a model's weights."""

    def __init__(self, model: Any, layer_kinds: Sequence[AttentionKind], store: KVStore) -> None:
        """`layer_kinds` has each layer's window and soft cap."""
        self._model = model
        self._decoder = model.get_decoder()
        self._layer_kinds = layer_kinds
        self._store = store
        self._layers: _RecordedLayers | None = None

    def logits(
        self, tokens: Sequence[int], spans: Sequence[TokenSpan], rows: torch.Tensor
    ) -> torch.Tensor:
        """Write the tokens' keys and values to the cache, and return the logits at these rows."""
        slots, paths = token_paths(spans)
        if self._layers and not self._layers.serve(len(tokens), len(slots)):
            # They hold on to the cache's old tensors, which must go before new ones are made.
            self._layers = None
        if self._layers is None:
            most_tokens = round_up(max(MIN_TOKENS, len(tokens)), steps=2)
            most_slots = max(MIN_PATH_SLOTS, 2 * len(slots))
            self._layers = _RecordedLayers(
                self._decoder, self._layer_kinds, self._store, most_tokens, most_slots
            )
        embeddings = self._decoder.embed_tokens(torch.tensor(tokens))
        hidden = self._layers.run(embeddings, slots, paths).index_select(0, rows)
        return head_logits(self._model, self._decoder.norm(hidden))


class _RecordedLayers:
    """The program of all layers, with its buffers. Each buffer has a row for each token."""

    def __init__(
        self,
        decoder: Any,
        layer_kinds: Sequence[AttentionKind],
        store: KVStore,
        most_tokens: int,
        most_slots: int,
    ) -> None:
        self._decoder = decoder
        self._config = decoder.config
        self._family = FAMILIES[self._config.model_type]
        self._store = store
        self._allocation = store.allocation
        self._dtype = decoder.norm.weight.dtype
        self._program = Program(kernels_for(self._dtype))

        self._slots = torch.zeros(most_slots, dtype=torch.int64)
        self._paths = torch.zeros(most_tokens, 2, dtype=torch.int64)
        self._new_slots = torch.zeros(most_tokens, dtype=torch.int64)
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        # The buffers of cosines and sines, by the further arguments of the model's `rotary_emb`.
        self._rotary_tables: dict[tuple[str, ...], list[torch.Tensor]] = {}
        self._hidden = self._buffer("hidden", self._config.hidden_size)

        for number, (layer, kind) in enumerate(zip(decoder.layers, layer_kinds, strict=True)):
            self._record_layer(number, layer, kind)
        self._row_counts = self._program.row_counts_of(list(self._buffers.values()))

    def serve(self, tokens: int, slots: int) -> bool:
        """Return whether the buffers are large enough for a pass, and the cache has not moved."""
        fits = tokens <= len(self._paths) and slots <= len(self._slots)
        return fits and self._allocation == self._store.allocation

    def run(
        self, embeddings: torch.Tensor, slots: torch.Tensor, paths: torch.Tensor
    ) -> torch.Tensor:
        """Return the last layer's output [tokens, width], which is valid until the next pass."""
        count = len(embeddings)
        starts, lengths = paths.unbind(1)
        depths = lengths - 1
        self._hidden[:count] = embeddings
        self._slots[: len(slots)] = slots
        self._paths[:count] = paths
        self._new_slots[:count] = slots[starts + depths]
        for layer_type, buffers in self._rotary_tables.items():
            tables = self._decoder.rotary_emb(embeddings, depths[None], *layer_type)
            for buffer, table in zip(buffers, tables, strict=True):
                buffer[:count] = table[0]
        self._row_counts.set(count)
        self._program.run()
        return self._hidden[:count]

    def _record_layer(self, number: int, layer: Any, kind: AttentionKind) -> None:
        family = self._family
        x = self._normalised(self._hidden, layer, family.before_attention)
        x = self._attention(x, number, layer.self_attn, kind)
        x = self._normalised(x, layer, family.after_attention)
        self._program.call("add", self._hidden, x)

        x = self._normalised(self._hidden, layer, family.before_mlp)
        x = self._mlp(x, layer.mlp)
        x = self._normalised(x, layer, family.after_mlp)
        self._program.call("add", self._hidden, x)

    def _attention(
        self, x: torch.Tensor, number: int, module: Any, kind: AttentionKind
    ) -> torch.Tensor:
        head_dim = module.head_dim
        key_heads = self._config.num_key_value_heads
        query_width = self._config.num_attention_heads * head_dim
        if hasattr(module, "qkv_proj"):
            widths = [query_width, key_heads * head_dim, key_heads * head_dim]
            queries, keys, values = self._linear(x, module, "qkv_proj").split(widths, dim=1)
        else:
            queries = self._linear(x, module, "q_proj")
            keys = self._linear(x, module, "k_proj")
            values = self._linear(x, module, "v_proj")
        if hasattr(module, "q_norm"):
            queries = self._normalised(queries, module, "q_norm")
            keys = self._normalised(keys, module, "k_norm")
        # SmolLM3 leaves the positions out in some layers.
        if getattr(module, "use_rope", True):
            for heads in (queries, keys):
                self._program.call("rotate", heads, head_dim, *self._rotary_table(number))

        caches = []
        for name, rows in (("keys", keys), ("values", values)):
            like = rows.new_empty(0, key_heads, head_dim)
            caches.append(self._store.provide((name, number), like).flatten(1))
            self._program.call("write_to_cache", rows, self._new_slots, caches[-1])

        options = AttentionOptions.of(key_heads, module.scaling, kind.window, kind.softcap)
        attended = self._buffer("attended", query_width)
        inputs = (queries, *caches, self._slots, self._paths)
        self._program.call("attention", *inputs, *options, attended, None)
        return self._linear(attended, module, "o_proj")

    def _mlp(self, x: torch.Tensor, module: Any) -> torch.Tensor:
        if hasattr(module, "gate_up_proj"):
            gate, up = self._linear(x, module, "gate_up_proj").chunk(2, dim=1)
        else:
            gate = self._linear(x, module, "gate_proj")
            up = self._linear(x, module, "up_proj")
        activation = find_activation(activation_of(module))
        assert activation is not None
        activated = self._buffer("activated", gate.shape[1])
        self._program.call("gated_activation", gate, up, *activation, activated)
        return self._linear(activated, module, "down_proj")

    def _linear(self, x: torch.Tensor, parent: Any, name: str) -> torch.Tensor:
        """Record a linear layer, with any LoRA adapter that it has."""
        layer = getattr(parent, name)
        base = getattr(layer, "base_layer", layer)
        result = self._buffer(name, base.out_features)
        multiply(self._program, x, base.weight.contiguous().T, result, bias=base.bias)
        for adapter in getattr(layer, "lora_A", ()):
            down = layer.lora_A[adapter].weight.contiguous()
            up = layer.lora_B[adapter]
            low_rank = multiply(self._program, x, down.T, self._buffer("low rank", len(down)))
            scale = layer.scaling[adapter]
            bias = None if up.bias is None else up.bias * scale
            right = up.weight.contiguous().T
            multiply(self._program, low_rank, right, result, adds=True, scale=scale, bias=bias)
        return result

    def _normalised(self, x: torch.Tensor, parent: Any, name: str | None) -> torch.Tensor:
        """Record the RMSNorm of that name, if there is one."""
        if name is None:
            return x
        norm = getattr(parent, name)
        assert norm.weight.dtype == x.dtype
        assert x.shape[1] % len(norm.weight) == 0
        result = self._buffer(name, x.shape[1])
        epsilon = float(self._config.rms_norm_eps)
        self._program.call("rms_norm", x, norm.weight, self._family.norm_offset, epsilon, result)
        return result

    def _rotary_table(self, number: int) -> list[torch.Tensor]:
        """Return the buffers for the cosines and the sines of a layer."""
        layer_type: tuple[str, ...] = ()
        if self._family.rotary_by_layer_type:
            layer_type = (self._config.layer_types[number],)
        if layer_type not in self._rotary_tables:
            position = torch.zeros(1, 1, dtype=torch.int64)
            cosines, _ = self._decoder.rotary_emb(self._hidden, position, *layer_type)
            names = (f"cosines {layer_type}", f"sines {layer_type}")
            width = cosines.shape[-1]
            self._rotary_tables[layer_type] = [self._buffer(name, width) for name in names]
        return self._rotary_tables[layer_type]

    def _buffer(self, name: str, width: int) -> torch.Tensor:
        """Return the buffer of that name and width. All layers use the same ones."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = zeros_for_left(len(self._paths), width, self._dtype)
        return self._buffers[name, width]
