"""The fallback for models that fail the parity check: their own attention and their own cache.

Generations of equal length run together. Nothing is padded, since not every model ignores padding.
"""

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from treadle.lm.engine.requests import Generation
from treadle.lm.model.loading import Model
from treadle.lm.model.routing import Routing, identities
from treadle.lm.model.vision import ImageEncoder, inject_image_features


@dataclass
class _Cohort:
    rows: dict[
        Generation, int
    ]  # each member's row of the cache; members with one prompt share a row at first
    cache: dict[str, Any] = field(
        default_factory=dict
    )  # under the name that this model's forward has for it


class StockDecoder:
    def __init__(
        self, model: Model, routing: Routing | None, image_encoder: ImageEncoder | None
    ) -> None:
        self._model, self._routing, self._image_encoder = model, routing, image_encoder
        takes = inspect.signature(model.forward).parameters
        self._options = {"use_cache": True} | (
            {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        )
        self._cohorts: list[_Cohort] = []

    def reset(self) -> None:
        self._cohorts = []

    def release(self, generation: Generation) -> None:
        for cohort in self._cohorts:
            cohort.rows.pop(generation, None)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def advance(self, running: list[Generation]) -> tuple[list[Generation], torch.Tensor]:
        known = {generation for cohort in self._cohorts for generation in cohort.rows}
        by_length = defaultdict(list)
        for generation in running:
            if generation not in known:
                by_length[len(generation.request.context) + len(generation.tokens)].append(
                    generation
                )
        self._cohorts += [_Cohort(dict.fromkeys(members, 0)) for members in by_length.values()]
        logits = torch.cat([self._advance(cohort) for cohort in self._cohorts])
        return [generation for cohort in self._cohorts for generation in cohort.rows], logits

    def _advance(self, cohort: _Cohort) -> torch.Tensor:
        members, device = list(cohort.rows), self._model.device
        if cohort.cache:
            for cache in cohort.cache.values():
                cache.reorder_cache(torch.tensor(list(cohort.rows.values()), device=device))
            rows, firsts = list(range(len(members))), members
            inputs = [member.tokens[-1:] for member in members]
        else:
            keys = [
                tuple(identities(each.request.context + each.tokens, each.routes))
                for each in members
            ]
            distinct = dict(zip(keys, members, strict=True))
            rows, firsts = [list(distinct).index(key) for key in keys], list(distinct.values())
            inputs = [member.request.context + member.tokens for member in firsts]
        if self._routing:
            self._routing.replay(
                [] if cohort.cache else [(each.routes, len(inputs[0])) for each in firsts], device
            )
        images = (image for member in members for image in member.request.images)
        with inject_image_features(
            self._image_encoder, self._model, [token for row in inputs for token in row], images, {}
        ):
            output = self._model(
                input_ids=torch.tensor(inputs, device=device), **cohort.cache, **self._options
            )
        cohort.cache = {
            name: value for name, value in output.items() if isinstance(value, transformers.Cache)
        }
        cohort.rows = dict(zip(members, rows, strict=True))
        if self._routing:
            routes = self._routing.taken().unflatten(0, (len(inputs), -1)).cpu().numpy()
            for member, row in cohort.rows.items():
                unrecorded = len(member.request.context) + len(member.tokens) - len(member.routes)
                member.record(routes[row, -unrecorded:])
        return output.logits[rows, -1]
