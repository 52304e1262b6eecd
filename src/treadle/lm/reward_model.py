"""A reward that is a model."""

import asyncio
import os
from functools import cached_property
from typing import Any

from treadle.tasks.messages import Message
from treadle.tasks.rewards.thoughts import (
    USUAL_FORMAT,
    ThoughtFormat,
    after_thoughts,
    without_thoughts,
)


class RewardModel:
    """A sequence classifier from transformers as a reward: its one logit, or the probability of `label`.

    One process loads it, and scores together all the conversations that are waiting. It sees no thoughts.
    """

    is_resident = True

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        label: str | None = None,
        batch_size: int = 16,
        device: str = "auto",
    ) -> None:
        self._name = os.path.abspath(model) if os.path.isdir(model) else str(model)  # noqa: PTH100, PTH112 (or a Hub id)
        self._label, self._batch_size, self._device = label, batch_size, device
        self._waiting: list[tuple[list[Message], asyncio.Future[float]]] = []
        self._scoring: asyncio.Task[None] | None = None

    async def __call__(
        self, messages: list[Message], thought_format: ThoughtFormat = USUAL_FORMAT
    ) -> float:
        *earlier, reply = messages
        never_answers = (
            reply["role"] == "assistant"
            and after_thoughts(reply["content"], thought_format) is None
        )
        if (
            never_answers and self._label
        ):  # a logit has no lowest value, so there the empty reply is scored
            return 0.0
        visible = [*map(without_thoughts, earlier), without_thoughts(reply, thought_format)]
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((visible, future))
        if not self._scoring or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_waiting())
        return await future

    async def _score_waiting(self) -> None:
        while self._waiting:
            batch, self._waiting = (
                self._waiting[: self._batch_size],
                self._waiting[self._batch_size :],
            )
            try:
                results: list[Any] = await asyncio.to_thread(
                    self._score, [messages for messages, _ in batch]
                )
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_exception(result) if isinstance(
                        result, Exception
                    ) else future.set_result(result)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import transformers

        from treadle.lm.model.loading import TOKENIZER_OPTIONS
        from treadle.runtime.machine import find_device

        transformers.utils.logging.disable_progress_bar()
        kind, dtype = (
            transformers.AutoModelForSequenceClassification,
            "float32" if self._device == "cpu" else "auto",
        )
        model, report = kind.from_pretrained(
            self._name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        labels, text_config = list(model.config.id2label.values()), model.config.get_text_config()
        if report["missing_keys"]:
            raise ValueError(
                f"{self._name} is not a trained classifier: it lacks {min(report['missing_keys'])}"
            )
        if self._label not in labels and (self._label or len(labels) > 1):
            raise ValueError(f"give RewardModel the label that is good, one of {labels}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, **TOKENIZER_OPTIONS)
        tokenizer.truncation_side, tokenizer.padding_side = "left", "right"
        if text_config.pad_token_id is not None:  # by which it finds a text's end
            tokenizer.pad_token_id = text_config.pad_token_id
        return model.to(find_device(self._device)).eval(), tokenizer

    def _score(self, conversations: list[list[Message]]) -> list[float]:
        import torch

        model, tokenizer = self._loaded
        config = model.config.get_text_config()
        can_pad, is_chat = config.pad_token_id is not None, bool(tokenizer.chat_template)
        if len(conversations) > 1 and not can_pad:
            return [score for messages in conversations for score in self._score([messages])]
        if is_chat:
            texts = [tokenizer.apply_chat_template(conversations, tokenize=False)]
        else:  # a pair: the question and the answer
            texts = [["\n".join(m["content"] for m in own[:-1]) for own in conversations]]
            texts += [[own[-1]["content"] for own in conversations]]
        positions = getattr(config, "max_position_embeddings", 2**20) - 2 * (
            "roberta" in config.model_type
        )  # from 2
        limit = min(tokenizer.model_max_length, positions)
        options = {
            "padding": can_pad,
            "truncation": True,
            "max_length": limit,
            "add_special_tokens": not is_chat,
        }
        with torch.inference_mode():
            logits = model(
                **tokenizer(*texts, return_tensors="pt", **options).to(model.device)
            ).logits.float()
        if logits.shape[1] == 1:
            return (logits.sigmoid() if self._label else logits)[:, 0].tolist()
        place = next(
            place for place, label in model.config.id2label.items() if label == self._label
        )
        return logits.softmax(1)[:, place].tolist()
