"""Decodes all running generations as one tree: one forward pass for new prompts and next tokens alike."""

import numpy as np
import torch

from treadle.lm.attention import Plan, Span, use_tree_attention
from treadle.lm.engine.cache import TreeCache
from treadle.lm.engine.requests import Generation
from treadle.lm.head import logits_at
from treadle.lm.models import Model

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one pass; longer prompts take several
NO_PATH = np.empty(0, np.int64)


class TreeDecoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        use_tree_attention(model)
        self.reset()

    def reset(self) -> None:
        self._cache = TreeCache()
        self._paths: dict[Generation, np.ndarray] = {}  # the cache slots of the tokens that the model has seen

    def release(self, generation: Generation) -> None:
        self._cache.release(self._paths.pop(generation, NO_PATH))

    def advance(self, running: list[Generation]) -> tuple[list[Generation], torch.Tensor]:
        device = self._model.device
        spans: list[Span] = []
        tokens: list[int] = []
        due: dict[Generation, int] = {}  # the row whose logits give its next token
        row_of: dict[int, int] = {}  # by slot, for this pass
        budget = PREFILL_TOKENS[device.type] + len(running)
        for generation in running:
            if len(tokens) >= budget:
                break
            path, context = self._paths.get(generation, NO_PATH), generation.request.context
            unseen = context[len(path) :] + generation.tokens[max(0, len(path) - len(context)) :]
            longer, new = self._cache.extend(path, unseen, budget - len(tokens))
            self._paths[generation], followed = longer, len(longer) - len(path)
            if followed == len(unseen) and longer[-1] not in row_of:
                new = max(new, 1)  # the cache has the last token's keys, but not its logits
            if new:
                row_of.update(zip(longer[-new:].tolist(), range(len(tokens), len(tokens) + new), strict=True))
                spans.append(Span(longer, new))
                tokens += unseen[followed - new : followed]
            if followed == len(unseen):
                due[generation] = row_of[longer[-1]]  # generations that agree so far share a row

        self._cache.write_to(torch.tensor(list(row_of), device=device))
        rows, shared = np.unique(np.array(list(due.values()), np.int64), return_inverse=True)
        logits = logits_at(self._model, Plan(spans, device, self._cache).inputs(tokens), rows.tolist())
        return list(due), logits[shared.tolist()]
