"""Treadle's own sampler, tasks and gateway around an engine that says what it is told to."""

import itertools
import json
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial

import tiny
import torch
import transformers

from treadle.gateway.episodes import listen
from treadle.gateway.server import Endpoint, Gateway
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Generation, Sampling
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.loading import ModelFiles
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import PromptSettings
from treadle.runtime.groups import Lease, Work
from treadle.runtime.weights import Weights
from treadle.serving.server import Server
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings


class Engine:
    """A reply is ids, or text that the end token follows. It grows by a token a step."""

    version, takes_constraints = None, True

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.running, self.contexts = tokenizer, {}, []
        self.next_reply = (
            replies if callable(replies) else lambda _: replies[len(self.contexts) - 1]
        )

    busy = saturated = property(lambda self: bool(self.running))

    def generate(self, request):
        self.contexts.append(self.tokenizer.decode(request.context))
        reply = self.next_reply(self.contexts[-1])
        generation = Generation(request, versions=[(0, 0)])
        self.running[generation] = (
            [*self.tokenizer.encode(reply), tiny.END] if isinstance(reply, str) else reply
        )
        return generation

    def step(self):
        for generation, script in self.running.items():
            tokens, request = generation.tokens, generation.request
            tokens.append(script[len(tokens)])
            generation.logprobs.append(-1.0)
            if tokens[-1] == tiny.END:
                generation.end_reason = "finished"
            elif request.stop and self.tokenizer.decode(tokens).endswith(request.stop):
                generation.end_reason = "stop"
            elif len(tokens) in (len(script), request.max_tokens):
                generation.end_reason = "truncated"
        done = [generation for generation in self.running if generation.end_reason]
        for generation in done:
            self.abort(generation)
        return done

    def abort(self, generation):
        del self.running[generation]

    def load(self, version):
        self.version = version


def sampler(replies, tokenizer=None, **settings):
    tokenizer, weights = tokenizer or tiny.byte_tokenizer(), Weights(torch.float32)
    config = transformers.LlamaConfig(max_position_embeddings=4096)
    files, prompts = (
        ModelFiles("tiny", None, 0, config, tokenizer, frozenset({tiny.END})),
        PromptSettings(**settings),
    )
    weights.publish(0, {})
    result = EngineSampler(Engine(tokenizer, replies), weights, Renderer(files, prompts), prompts)
    result.refresh_weights()
    return result


def play(sampler, episodes=1, row=(), step=0, before_closing=lambda _: None, **settings):
    """One row's episodes of a task."""
    with closing(UserCode(RewardSettings(**{"processes": 1} | settings), listen=listen)) as code:
        splits = {"train": Split(episodes, Sampling())}
        worker = LanguageWorker(
            sampler, code, splits, seed=0, total_steps=100, max_calls=sampler.settings.max_calls
        )
        worker.start(Lease(0, Work("train", 0, 0), step, 0, example=Example("here", Row(row))))
        deadline = time.monotonic() + 120
        while not (groups := worker.poll()):
            assert time.monotonic() < deadline
        before_closing(groups[0].payload)
    return groups[0].payload if episodes > 1 else groups[0].payload[0]


@contextmanager
def serving(sampler, key="secret", **options):
    """Gives the address without /v1."""
    with (
        closing(Server(sampler, lambda _: None, **options)) as server,
        closing(Gateway("127.0.0.1", 0)) as gateway,
    ):
        server.start()
        gateway.endpoints[""] = Endpoint(key, server.ask)
        yield gateway.url
        server.check()


def answer_at_once(sampler, recorder, chat):
    reply = Future()
    sampler.ask(recorder, chat, reply.set_result)
    while sampler.busy:
        sampler.step()
    return reply


@contextmanager
def one_episode(sampler, sampling=None):
    """Gives an address at the gateway, and the trajectory of its calls. No process is started."""
    recorder = Recorder(sampling or Sampling(), "seed", max_calls=100)
    with listen(partial(answer_at_once, sampler, recorder)) as address:
        yield address, recorder.trajectory


def trained(calls):
    """(context, token) for each token that carries loss, read back out of the packs."""
    pairs = []
    for pack in pack_calls(calls, 9999, branching=True):
        paths = {row: span.path for span in pack.spans for row in span.path[-span.new :]}
        for row, target in zip(pack.rows, pack.targets, strict=True):
            pairs.append(([pack.tokens[index] for index in paths[row] if index <= row], target))
    return sorted(pairs)


def as_sampled(calls):
    return sorted(
        (call.context + call.tokens[:i], token)
        for call in calls
        for i, token in enumerate(call.tokens)
    )


def is_one_row(calls):
    """Each call goes on from the last one's very tokens."""
    return all(
        b.context[: len(a.context + a.tokens)] == a.context + a.tokens
        for a, b in itertools.pairwise(calls)
    )


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
