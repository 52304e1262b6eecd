"""Attention for decoding rows, written out one row at a time."""

import torch


def attention_by_rows(queries, keys, values, paths, kind, scale, sinks):
    outputs = []
    for query, path in zip(queries.float(), paths, strict=True):
        path = path[-kind.window :] if kind.window else path
        group = kind.heads // kind.key_heads
        own_keys, own_values = (x[path].float().repeat_interleave(group, 1) for x in (keys, values))
        scores = torch.einsum("hd,nhd->hn", query, own_keys) * scale
        if kind.softcap:
            scores = kind.softcap * (scores / kind.softcap).tanh()
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None]], dim=1)
        outputs.append(torch.einsum("hn,nhd->hd", scores.softmax(1)[:, : len(path)], own_values))
    return torch.stack(outputs).to(queries.dtype)
