"""Tiny models with recurrent layers, attention sinks or sliding windows."""

import tiny

DELTA_NET = tiny.ARCHITECTURES["hybrid"][1]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_n_groups": 2}
FAMILIES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": CONVOLUTION,
    "lfm2_moe": CONVOLUTION | EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0}
    | {"shared_intermediate_size": 32, "mamba_chunk_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1], "mamba_chunk_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
}


def model_of(family):
    model = tiny.model(family, **FAMILIES[family] | {"initializer_range": 0.1})
    for name, parameter in model.named_parameters():
        # A state that decays slowly shows a wrong ancestor many tokens later.
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, 0)
        if name.endswith(("sinks", "conv.bias", "conv1d.bias")):
            parameter.data.normal_()
    return model
