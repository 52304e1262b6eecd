"""The start-up check that admits a model to the fast paths, by comparing them with its stock forward."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from PIL import Image

from treadle.errors import UserError
from treadle.lm.model.attention.plan import AttentionPlan, use_tree_attention
from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.head import head_logits, hidden_states, logits_at
from treadle.lm.model.loading import Model, clone, unwrapped
from treadle.lm.model.routing import Experts, find_experts, has_experts
from treadle.lm.model.vision import ImageEncoder
from treadle.tasks.images import image_source

# The error of the logits as a share of their spread, by the dtype of the weights.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.1}
PREFIX, BRANCH = 8, 8  # tokens


@dataclass(frozen=True)
class Parity:
    chunked_head: bool  # `head_logits` gives the model's own logits
    why_not_tree: str | None
    experts: Experts | None = None  # if it has routes that can be replayed
    image_encoder: ImageEncoder | None = None  # if it sees

    @property
    def tree(self) -> bool:
        return self.why_not_tree is None


@torch.no_grad()
def check_parity(model: Model, image_encoder: ImageEncoder | None = None) -> Parity:
    model = unwrapped(model)
    parity = replace(_check_tree(clone(model)), image_encoder=image_encoder)
    if image_encoder:
        _check_sight(
            model, ImageEncoder(image_encoder.processor, is_frozen=False)
        )  # which keep no features of this trial
    if not has_experts(model):
        return parity
    probe, tokens = clone(model), torch.arange(PREFIX, device=model.device)[None]
    return replace(
        parity, experts=find_experts(probe, lambda: probe(input_ids=tokens, use_cache=False))
    )


def _check_tree(model: Model) -> Parity:
    """Run a prefix with two branches as one tree, and each branch as a row of its own."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(min(vocabulary, 1000), size=PREFIX + 2 * BRANCH)
    first, second = np.arange(PREFIX + BRANCH), np.r_[:PREFIX, PREFIX + BRANCH : len(tokens)]
    ids = torch.tensor(tokens, device=model.device)[None]
    rows = [{"input_ids": ids[:, path], "use_cache": False} for path in (first, second)]
    stock = [model(**row).logits[0] for row in rows]

    try:
        head_matches = _matches(
            head_logits(model, hidden_states(model, rows[0])), stock[0], model.dtype
        )
    except (AttributeError, IndexError, RuntimeError, TypeError):
        head_matches = False
    if not head_matches:
        return Parity(
            False, "it changes its logits after the output head in a way that Treadle does not know"
        )

    layers = transformers.DynamicCache(config=model.config).layers
    if any(
        type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer")
        for layer in layers
    ):
        return Parity(True, "some of its layers carry a state from token to token")
    if not model.is_backend_compatible():
        return Parity(True, "its attention cannot be replaced")
    plan = AttentionPlan(
        tokens.tolist(), [TokenSpan(first, len(first)), TokenSpan(second, BRANCH)], model.device
    )
    try:
        use_tree_attention(model)
        tree = logits_at(model, plan.inputs(), torch.arange(len(tokens), device=model.device))
    except Exception as error:  # any model's code may refuse in its own way
        return Parity(True, f"tree attention failed in it ({error})")
    # A window longer than this probe would not show in the logits.
    if {getattr(layer, "sliding_window", None) for layer in layers} - {None} != set(
        plan.windows
    ) - {None, 0}:
        return Parity(True, "it does not pass its sliding window on to the attention function")
    if not _matches(tree, torch.cat([stock[0], stock[1][PREFIX:]]), model.dtype):
        return Parity(True, "its logits change when its tokens are laid out as a tree")
    return Parity(True, None)


def _check_sight(model: Model, image_encoder: ImageEncoder) -> None:
    """An image must come down to vectors in the places of tokens, as the model's own processor and forward have it."""
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    )
    url, words = image_source(noise), " what is in this picture?"
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    why = "it gives an image's tokens positions in the plane" if "mrope_section" in rope else None
    try:
        inputs = {"text": [image_encoder.placeholder + words], "images": [[noise]]}
        stock = (
            image_encoder.processor(**inputs, add_special_tokens=False, return_tensors="pt")
            .to(model.device)
            .to(model.dtype)
        )
        tokens = image_encoder.placeholder_ids(url) + image_encoder.processor.tokenizer.encode(
            words, add_special_tokens=False
        )
        ids = torch.tensor([tokens], device=model.device)
        last = torch.arange(len(tokens), device=model.device)[-BRANCH:]
        with image_encoder.inject_image_features(model, tokens, [url], {}):
            ours = logits_at(model, {"input_ids": ids, "use_cache": False}, last)
        if not _matches(ours, logits_at(model, {**stock, "use_cache": False}, last), model.dtype):
            why = "it does more with an image than to put its features in the places of tokens"
    except Exception as error:  # any model's code may refuse in its own way
        why = f"a trial with an image failed ({error}). If you set processor_kwargs, they may not fit each other"
    if why:
        raise UserError(f"model: this model that sees is not supported, because {why}.")


def _matches(logits: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype) -> bool:
    error = (logits.float() - stock.float()).std(-1).mean()  # a shift of all logits changes nothing
    return bool(error <= TOLERANCE[dtype] * stock.float().std(-1).mean())
