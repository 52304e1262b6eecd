"""Scores conversations with a trained classifier."""

import asyncio
import os
from typing import Any, NamedTuple

from treadle.tasks.messages import Message
from treadle.tasks.rewards.thoughts import (
    DEFAULT_THOUGHT_FORMAT,
    ThoughtFormat,
    after_thoughts,
    without_thoughts,
)

UNLIMITED_POSITIONS = 2**20
ROBERTA_FIRST_POSITION = 2


class _PendingScore(NamedTuple):
    """A conversation that waits for the next batch."""

    messages: list[Message]
    score: asyncio.Future[float]


class RewardModel:
    """A transformers sequence classifier as a reward: its one logit, or the probability of `label`.

    One process loads it, and scores together all the conversations that are waiting. It sees no
    thoughts.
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
        self._name = str(model)  # a Hub id or a folder
        if os.path.isdir(model):  # noqa: PTH112
            self._name = os.path.abspath(model)  # noqa: PTH100
        self._label = label
        self._batch_size = batch_size
        self._device = device
        self._classifier: _Classifier | None = None
        self._waiting: list[_PendingScore] = []
        self._scoring: asyncio.Task[None] | None = None

    async def __call__(
        self, messages: list[Message], thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
    ) -> float:
        """Return the score of a conversation."""
        *earlier, reply = messages
        never_answers = (
            reply["role"] == "assistant"
            and after_thoughts(reply["content"], thought_format) is None
        )
        # A probability has a lowest value to give. A logit has none, so the empty reply is scored.
        if never_answers and self._label:
            return 0.0

        visible = [*map(without_thoughts, earlier), without_thoughts(reply, thought_format)]
        score = asyncio.get_running_loop().create_future()
        self._waiting.append(_PendingScore(visible, score))
        if self._scoring is None or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_waiting())
        return await score

    async def _score_waiting(self) -> None:
        while self._waiting:
            batch = self._waiting[: self._batch_size]
            self._waiting = self._waiting[self._batch_size :]
            conversations = [pending.messages for pending in batch]
            try:
                scores = await asyncio.to_thread(self.score_conversations, conversations)
            except Exception as error:
                for pending in batch:
                    if not pending.score.done():
                        pending.score.set_exception(error)
                continue
            for pending, score in zip(batch, scores, strict=True):
                # A caller may have been cancelled meanwhile.
                if not pending.score.done():
                    pending.score.set_result(score)

    def score_conversations(self, conversations: list[list[Message]]) -> list[float]:
        """Return one score for each conversation. The first call loads the model."""
        if self._classifier is None:
            self._classifier = _Classifier(self._name, self._label, self._device)
        return self._classifier.score(conversations)


class _Classifier:
    """A loaded classifier. Only the process that scores pays for importing torch."""

    def __init__(self, name: str, label: str | None, device: str) -> None:
        import transformers

        from treadle.lm.model.pretrained import TOKENIZER_OPTIONS
        from treadle.runtime.system.machine import find_device

        transformers.utils.logging.disable_progress_bar()
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            dtype="float32" if device == "cpu" else "auto",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            missing = min(report["missing_keys"])
            raise ValueError(f"{name} is not a trained classifier: it lacks {missing}")
        labels = list(model.config.id2label.values())
        needs_label = bool(label) or len(labels) > 1
        if needs_label and label not in labels:
            raise ValueError(f"give RewardModel the label that is good, one of {labels}")
        self._label = label
        self._config = model.config.get_text_config()

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, **TOKENIZER_OPTIONS)
        self._tokenizer.truncation_side = "left"
        self._tokenizer.padding_side = "right"
        self._can_pad = self._config.pad_token_id is not None
        if self._can_pad:
            # The model finds the end of a text by the padding token in its own config.
            self._tokenizer.pad_token_id = self._config.pad_token_id
        self._model = model.to(find_device(device)).eval()

    def score(self, conversations: list[list[Message]]) -> list[float]:
        """Return one score for each conversation."""
        if self._can_pad:
            return self._score_batch(conversations)
        return [self._score_batch([messages])[0] for messages in conversations]

    def _score_batch(self, conversations: list[list[Message]]) -> list[float]:
        import torch

        inputs = self._tokenize(conversations).to(self._model.device)
        with torch.inference_mode():
            logits = self._model(**inputs).logits.float()  # [conversations, labels]
        if logits.shape[1] > 1:
            columns = self._model.config.id2label.items()
            column = next(column for column, label in columns if label == self._label)
            return logits.softmax(1)[:, column].tolist()
        if self._label:
            return logits.sigmoid()[:, 0].tolist()
        return logits[:, 0].tolist()

    def _tokenize(self, conversations: list[list[Message]]) -> Any:
        positions = getattr(self._config, "max_position_embeddings", UNLIMITED_POSITIONS)
        if "roberta" in self._config.model_type:
            positions -= ROBERTA_FIRST_POSITION
        options = {
            "padding": self._can_pad,
            "truncation": True,
            "max_length": min(self._tokenizer.model_max_length, positions),
            "return_tensors": "pt",
        }
        if self._tokenizer.chat_template:
            texts = self._tokenizer.apply_chat_template(conversations, tokenize=False)
            return self._tokenizer(texts, add_special_tokens=False, **options)

        # A model without a chat template reads a pair of texts.
        questions = []
        answers = []
        for *earlier, reply in conversations:
            questions.append("\n".join(message["content"] for message in earlier))
            answers.append(reply["content"])
        return self._tokenizer(questions, answers, add_special_tokens=True, **options)
