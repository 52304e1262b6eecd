"""A worker that also keeps each call's request and messages, for episodes that leave the process.

Training needs only a call's tokens, so its worker keeps just an episode's last conversations.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.worker import LanguageWorker
from treadle.lm.trajectory import Call
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.messages import Message

EXCHANGE = "exchange"  # its name among a call's extras


class Exchange(NamedTuple):
    """One model call, as text."""

    chat: ChatRequest
    # The conversation so far, with the reply.
    messages: list[Message]
    # Unlike the engine's, this tells of a tool call that could not be read.
    end_reason: str


class ExchangeRecorder(Recorder):
    """Adds its `Exchange` to each call."""

    def record(self, chat: ChatRequest, call: Call, reply: Reply) -> Reply:
        """Add a call to the trajectory, and return its reply."""
        # A task that runs in this process could change the messages later.
        exchange = Exchange(chat, copy.deepcopy(reply.messages), reply.end_reason)
        return super().record(chat, replace(call, extras=call.extras | {EXCHANGE: exchange}), reply)


class ExchangeWorker(LanguageWorker):
    """The usual worker, whose calls each have their `Exchange`."""

    recorder_class = ExchangeRecorder
