"""The start-up check that admits a model to the fast paths, by comparing with its stock forward."""

import logging
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from treadle.errors import UserError
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.plan import AttentionPlan, use_tree_attention
from treadle.lm.model.attention.spans import AttentionKind, TokenSpan
from treadle.lm.model.compiled.library import why_unusable
from treadle.lm.model.dense.families import why_not_dense
from treadle.lm.model.dense.step import DenseStep
from treadle.lm.model.head import head_logits, hidden_states, logits_at
from treadle.lm.model.loading import Model, clone, unwrapped
from treadle.lm.model.recurrent.mixers import known_mixers
from treadle.lm.model.recurrent.recurrence import StateStore, TreeRecurrence
from treadle.lm.model.routing import Experts, find_experts, has_experts
from treadle.lm.model.vision import ImageEncoder
from treadle.tasks.images import image_source

# The allowed error of the logits, as a share of their spread, by the dtype of the weights.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.1, torch.float16: 0.1}
# The probe is a prefix with two branches.
PREFIX_TOKENS = 8
BRANCH_TOKENS = 8


@dataclass(frozen=True)
class Parity:
    """What the check found out about a model."""

    chunked_head: bool  # `head_logits` gives the model's own logits
    why_not_tree: str | None
    experts: Experts | None = None  # if it has routes that can be replayed
    image_encoder: ImageEncoder | None = None  # if it is a vision-language model
    attention_kinds: tuple[AttentionKind, ...] = ()  # of its layers in order, if it runs as a tree
    why_not_dense_step: str | None = "the model keeps its own attention"
    state_bytes: int = 0  # of a hybrid's recurrent state, for one sequence

    @property
    def tree(self) -> bool:
        """Return whether the model gives the same logits when its tokens are laid out as a tree."""
        return self.why_not_tree is None


@torch.no_grad()
def check_parity(model: Model, image_encoder: ImageEncoder | None = None) -> Parity:
    """Probe a model with a few tokens. The model is left as it is."""
    model = unwrapped(model)
    if known_mixers(model):
        # transformers would advise kernels for its recurrent layers, which only this check runs.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    parity = _check_tree(clone(model))
    if image_encoder:
        # An encoder that is not frozen keeps no features of this trial.
        in_plane = image_encoder.has_plane_positions
        trial = ImageEncoder(image_encoder.processor, is_frozen=False, has_plane_positions=in_plane)
        _check_images(model, trial, parity)
    experts = None
    if has_experts(model):
        probe = clone(model)
        tokens = torch.arange(PREFIX_TOKENS, device=model.device)[None]
        experts = find_experts(probe, lambda: probe(input_ids=tokens, use_cache=False))
    return replace(parity, experts=experts, image_encoder=image_encoder)


class _AttentionRecorder:
    """A `TreeAttention` that notes what each layer asks for."""

    def __init__(self, plan: AttentionPlan) -> None:
        self._plan = plan
        self.kinds: list[AttentionKind] = []

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Note the kind of layer, and compute it."""
        kind = AttentionKind(
            heads=queries.shape[1],
            key_heads=keys.shape[1],
            key_dim=keys.shape[2],
            value_dim=values.shape[2],
            window=window,
            softcap=softcap,
            has_sinks=sinks is not None,
        )
        self.kinds.append(kind)
        return self._plan.attend(queries, keys, values, scale, window, softcap, sinks)


def _check_tree(model: Model) -> Parity:
    """Run a prefix with two branches as one tree, and each branch as a row of its own."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    count = PREFIX_TOKENS + 2 * BRANCH_TOKENS
    tokens = np.random.default_rng(0).integers(min(vocabulary, 1000), size=count)
    first_path = np.arange(PREFIX_TOKENS + BRANCH_TOKENS)
    second_path = np.r_[:PREFIX_TOKENS, len(first_path) : count]
    ids = torch.tensor(tokens, device=model.device)[None]
    first_logits = model(input_ids=ids[:, first_path], use_cache=False).logits[0]
    second_logits = model(input_ids=ids[:, second_path], use_cache=False).logits[0]

    if model.dtype == torch.float16 and not first_logits.isfinite().all():
        raise UserError("This model's numbers are too large for float16. Use --dtype float32.")
    if not _head_matches(model, ids[:, first_path], first_logits):
        why = "it changes its logits after the output head in a way that Treadle does not know"
        return Parity(chunked_head=False, why_not_tree=why)

    cache_layers = transformers.DynamicCache(config=model.config).layers
    # Subclasses of these two keep more than keys and values.
    recurrent_layers = {
        number
        for number, layer in enumerate(cache_layers)
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer)
    }
    if recurrent_layers != {mixer.layer_idx for mixer in known_mixers(model)}:
        return _not_a_tree("some of its layers carry a state in a way that Treadle does not know")
    # A hybrid does not declare this, although its attention layers are like any others.
    if not (model.is_backend_compatible() or recurrent_layers):
        return _not_a_tree("its attention cannot be replaced")

    spans = [TokenSpan(first_path, len(first_path)), TokenSpan(second_path, BRANCH_TOKENS)]
    states = StateStore()
    recurrence = TreeRecurrence.of_whole_tree(spans, model.device, states)
    plan = AttentionPlan(
        tokens.tolist(), spans, model.device, use_flash=False, recurrence=recurrence
    )
    recorder = _AttentionRecorder(plan)
    try:
        use_tree_attention(model)
        all_rows = torch.arange(count, device=model.device)
        tree_logits = logits_at(model, plan.inputs(recorder), all_rows)
    except Exception as error:  # any model's code may refuse in its own way
        return _not_a_tree(f"tree attention failed in it ({error})")

    # A window that is longer than this probe would not show in the logits.
    declared_windows = {getattr(layer, "sliding_window", None) for layer in cache_layers} - {None}
    passed_windows = {kind.window for kind in recorder.kinds if kind.window}
    if declared_windows != passed_windows:
        return _not_a_tree("it does not pass its sliding window on to the attention function")
    stock_logits = torch.cat([first_logits, second_logits[PREFIX_TOKENS:]])
    if not _matches(tree_logits, stock_logits, model.dtype):
        return _not_a_tree("its logits change when its tokens are laid out as a tree")
    kinds = tuple(recorder.kinds)
    why_not_dense_step = _why_not_dense_step(model, kinds, tokens.tolist(), spans, stock_logits)
    return Parity(
        chunked_head=True,
        why_not_tree=None,
        attention_kinds=kinds,
        why_not_dense_step=why_not_dense_step,
        state_bytes=states.bytes_per_state,
    )


def _why_not_dense_step(
    model: Model,
    kinds: tuple[AttentionKind, ...],
    tokens: list[int],
    spans: list[TokenSpan],
    stock_logits: torch.Tensor,
) -> str | None:
    """Run the same tree through the compiled layers, if the model's family has them."""
    if why_unusable(model.device, model.dtype):
        return "it needs compiled kernels"
    try:
        why_not = why_not_dense(model)
        if why_not:
            return why_not
        logits = _dense_step_logits(model, kinds, tokens, spans)
    except Exception as error:  # another release of transformers may lay the family out differently
        return f"it failed in this model ({error!r})"
    if not _matches(logits, stock_logits, model.dtype):
        return "its logits differ from the model's own"
    return None


def _dense_step_logits(
    model: Model, kinds: tuple[AttentionKind, ...], tokens: list[int], spans: list[TokenSpan]
) -> torch.Tensor:
    # peft keeps an adapter in float32, and the sampler gets it in the dtype of the base.
    if any(parameter.dtype != model.dtype for parameter in model.parameters()):
        model = clone(model, lambda parameter: parameter.to(model.dtype))
    store = KVStore()
    store.reserve(len(tokens))
    return DenseStep(model, kinds, store).logits(tokens, spans, torch.arange(len(tokens)))


def _not_a_tree(why: str) -> Parity:
    return Parity(chunked_head=True, why_not_tree=why)


def _head_matches(model: Model, ids: torch.Tensor, stock_logits: torch.Tensor) -> bool:
    try:
        hidden = hidden_states(model, {"input_ids": ids, "use_cache": False})
        return _matches(head_logits(model, hidden), stock_logits, model.dtype)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False


def _check_images(model: Model, image_encoder: ImageEncoder, parity: Parity) -> None:
    """Refuse a model that does something with an image that `ImageEncoder` does not know."""
    why = None
    if image_encoder.has_plane_positions and not parity.tree:
        why = f"its images have positions in the plane, and {parity.why_not_tree}"
    try:
        if not _image_logits_match(model, image_encoder):
            why = "it does more with an image than to put its features in the places of tokens"
    except Exception as error:  # any model's code may refuse in its own way
        why = (
            f"a trial with an image failed ({error}). If you set processor_kwargs, they may not "
            "fit each other"
        )
    if why:
        raise UserError(f"model: this model that sees is not supported, because {why}.")


def _image_logits_match(model: Model, image_encoder: ImageEncoder) -> bool:
    """Compare injected image features with the model's own processor and forward."""
    pixels = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    url = image_source(image)
    question = " what is in this picture?"
    processor = image_encoder.processor

    stock_inputs = processor(
        text=[image_encoder.placeholder + question],
        images=[[image]],
        add_special_tokens=False,
        return_tensors="pt",
    )
    stock_inputs = stock_inputs.to(model.device).to(model.dtype)

    question_tokens = processor.tokenizer.encode(question, add_special_tokens=False)
    tokens = image_encoder.placeholder_ids(url) + question_tokens
    ids = torch.tensor([tokens], device=model.device)
    last_rows = torch.arange(len(tokens), device=model.device)[-BRANCH_TOKENS:]
    inputs = {"input_ids": ids, "use_cache": False}
    if image_encoder.has_plane_positions:
        span = TokenSpan(np.arange(len(tokens)), len(tokens))
        positions = image_encoder.positions([span], [SimpleNamespace(context=tokens, images=[url])])
        inputs["position_ids"] = torch.tensor(positions[:, None], device=model.device)
    with image_encoder.inject_image_features(model, tokens, [url], {}):
        logits = logits_at(model, inputs, last_rows)
    # Such a model keeps a shift of positions from an image, which must not stay in this one.
    model = clone(model)
    stock_logits = logits_at(model, {**stock_inputs, "use_cache": False}, last_rows)
    return _matches(logits, stock_logits, model.dtype)


def _matches(logits: torch.Tensor, stock_logits: torch.Tensor, dtype: torch.dtype) -> bool:
    # The error is a standard deviation, since a shift of all logits changes nothing.
    error = (logits.float() - stock_logits.float()).std(-1).mean()
    spread = stock_logits.float().std(-1).mean()
    return bool(error <= TOLERANCE[dtype] * spread)
