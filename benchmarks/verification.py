"""What `--verify` rejects, with the real model part-way through the quickstart.

Honest and dishonest workers' answers go through the run's real validator.
"""

import argparse
import copy
import json
import math
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial, partialmethod
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from bfloat16 import quick_bfloat16
from fixed_settings import GRPO, ORDERS

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.inputs import checked_inputs
from treadle.launch.remote.build_validator import build_validator, build_verifier
from treadle.lm.engine.gumbel import GumbelMaxSampler
from treadle.lm.model.loading import trainable
from treadle.lm.trajectory import codec
from treadle.remote.verification import LIMITS, Distances, RunningDistances
from treadle.runtime.groups import TRAIN, Lease, Rejection, Work
from treadle.runtime.system.machine import ProcessRole, torch_settings
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.weights import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The ids that an edit puts in: the model's vocabulary without its special tokens.
ORDINARY_TOKENS = range(100, 49152)
TRAINING_STEPS = 20
LEASES_AT_ONCE = 16

rng = random.Random(0)


class Checkpoints(NamedTuple):
    """Two models that are one step apart, and their rows."""

    first: str
    second: str
    data: str


def make_checkpoints(folder):
    """Train the two models, unless the folder has them from an earlier run."""
    if not (folder / "second").exists():
        recipe = treadle.init("orders", folder / "orders")
        settings = ORDERS | {"eval_data": None, "steps": TRAINING_STEPS}
        run = treadle.train(recipe, **settings, out=folder / "run")
        treadle.export(run, folder / "first")
        run = treadle.resume(run.path, steps=TRAINING_STEPS + 1)
        treadle.export(run, folder / "second")
    paths = (folder / "first", folder / "second", folder / "orders/train.jsonl")
    return Checkpoints(*(str(path) for path in paths))


def load(stack, model, data, dtype):
    """Return a verified run's domain, and its model in memory."""
    recipe = LanguageRecipe(
        model=model,
        data=data,
        reward="none",
        max_tokens=12,
        verify=True,
        inline=True,
        dtype=dtype,
        **GRPO,
    )
    examples, code = stack.enter_context(checked_inputs(recipe))
    domain = LanguageDomain(recipe, examples, code, print, stack)
    return domain, domain.load(ProcessRole(learns=False), print, stack)


def batches_of_leases(domain, rows):
    """Return a lease for each row, in batches. A lease's id is its row."""
    leases = []
    for row in rows:
        work = Work(TRAIN, row, epoch=0)
        leases.append(Lease(row, work, 0, math.inf, example=domain.example_of(work)))
    starts = range(0, len(leases), LEASES_AT_ONCE)
    return [leases[start : start + LEASES_AT_ONCE] for start in starts]


def quantised(weight, bits):
    """Round a weight symmetrically, in groups of 64."""
    groups = weight.float().reshape(-1, 64)
    step = groups.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view_as(weight)


def sample(model, data, rows, dtype="bfloat16", threads=None, bits=None):
    """Return a worker's answer for each row. With `bits`, its projections are quantised."""
    with ExitStack() as stack, torch_settings(threads, deterministic=False):
        domain, policy = load(stack, model, data, dtype)
        weights = Weights(policy.dtype)
        worker = policy.build_worker(weights)
        tensors = {}
        for name, tensor in trainable(policy.model).items():
            # A run sends its weights in bfloat16.
            tensors[name] = tensor.bfloat16()
            if bits and "proj" in name:
                tensors[name] = quantised(tensors[name], bits)
        weights.publish(0, tensors)
        worker.refresh_weights()

        payloads = {}
        for batch in batches_of_leases(domain, rows):
            for lease in batch:
                worker.start(lease)
            while not all(lease.id in payloads for lease in batch):
                for group in worker.poll():
                    payloads[group.lease.id] = codec().encode(group.payload)
        return payloads


def tampered(payloads, count, cheat):
    """Return copies of the first few answers that the cheat can change. It says whether it did."""
    changed = {}
    for row, payload in payloads.items():
        if len(changed) == count:
            break
        episodes = copy.deepcopy(payload)
        if cheat(episodes):
            changed[row] = episodes
    return changed


def calls_of(episodes):
    """Return each episode's only call."""
    return [episode["calls"][0] for episode in episodes]


def edit_tokens(share, episodes):
    """Edit a share of the tokens, and at least one. A reply's last would show in how it ends."""
    calls = calls_of(episodes)
    places = [(call, index) for call in calls for index in range(len(call["tokens"]) - 1)]
    count = max(1, round(share * (len(places) + len(calls))))
    for call, index in rng.sample(places, count):
        call["tokens"][index] = rng.choice(ORDINARY_TOKENS)
    return True


def swap_a_likely_token(episodes):
    """Give one reply another's first token, which the model finds likely."""
    first, *others = calls_of(episodes)
    for other in others:
        if other["tokens"][0] != first["tokens"][0]:
            first["tokens"][0] = other["tokens"][0]
            return True
    return False


def shift_logprobs(amount, episodes):
    """Lower every log-probability."""
    for call in calls_of(episodes):
        call["logprobs"] = [logprob - amount for logprob in call["logprobs"]]
    return True


def claim_a_reward(episodes):
    """Give one episode a reward, which only the run may do."""
    episodes[0]["reward"] = 1.0
    return True


def sample_steered(sampler, slack):
    """Take the second-best block whenever it loses by little, and report true values for it."""
    best = sampler.block_scores.topk(2)
    is_close = best.values[:, 0] - best.values[:, 1] < slack
    return sampler.sample_within(torch.where(is_close, best.indices[:, 1], best.indices[:, 0]))


class RecordingVerifier:
    """Passes groups on to a verifier, and keeps the distances that it finds."""

    def __init__(self, verifier):
        self._verifier = verifier
        self.recorded = []

    def distances(self, groups, versions):
        """Return the verifier's distances."""
        distances = self._verifier.distances(groups, versions)
        self.recorded += distances
        return distances


class Judge:
    """A run's validator, with the weights of one model as version 0."""

    def __init__(self, stack, model, data):
        self._domain, policy = load(stack, model, data, "bfloat16")
        self._verifier = RecordingVerifier(build_verifier(policy))
        self._validator = build_validator(self._domain, {}, self._verifier, print)
        publisher = WeightPublisher(policy.dtype, 1)
        manifest = publisher.publish(0, trainable(policy.model))
        self._validator.offer([manifest], lambda origin, digest: publisher.read(digest))

    def report(self, case, payloads):
        """Examine each answer as a different worker's, and print a line of JSON."""
        self._verifier.recorded = []
        started = time.perf_counter()
        verdicts = []
        for batch in batches_of_leases(self._domain, payloads):
            for lease in batch:
                self._validator.describe(lease)
                self._validator.submit(lease, f"{case}/{lease.id}", payloads[lease.id])
            while self._validator.busy:
                verdicts += self._validator.poll()
        seconds = time.perf_counter() - started

        rejections = [verdict for verdict in verdicts if isinstance(verdict, Rejection)]
        line = {"case": case, "groups": len(payloads), "rejected": len(rejections)}
        line |= summarise(self._verifier.recorded)
        line["seconds_a_group"] = round(seconds / len(payloads), 3)
        print(json.dumps(line), flush=True)


def summarise(groups):
    """Return what the groups' distances say, with each distance's least, median and most."""
    # This much would be caught of a cheat that computed true values for its edited text.
    by_tokens_alone = [
        group
        for group in groups
        if group.deficit > LIMITS.deficit or group.mean_deficit > LIMITS.mean_deficit
    ]
    # These are the findings if one worker had sent all of the groups.
    running = RunningDistances()
    findings = [running.judge("", group).distance for group in groups]
    too_far = [number for number, distance in enumerate(findings, 1) if distance > 1]
    summary = {
        "by_tokens_alone": len(by_tokens_alone),
        "barred_at": min(too_far, default=None),
        "largest_distance": round(max(findings, default=0), 2),
    }
    if groups:
        for name, values in zip(Distances._fields, np.abs(groups).T, strict=True):
            summary[name] = np.quantile(values, [0, 0.5, 1]).round(3).tolist()
    return summary


def report_all(judge, checkpoints, rows, many, some):
    """Report each case. The main ones have `many` groups, and the others `some`."""
    model, neighbour, data = checkpoints
    honest = sample(model, data, rows[3 * many // 2 :])
    judge.report("honest", honest)
    judge.report("honest, one thread", sample(model, data, rows[: many // 2], threads=1))
    judge.report("honest, float32", sample(model, data, rows[many // 2 : 3 * many // 2], "float32"))

    judge.report("the next step's checkpoint", sample(neighbour, data, rows[:some]))
    judge.report("the first checkpoint", sample(MODEL, data, rows[:many]))
    judge.report("5% of the tokens edited", tampered(honest, many, partial(edit_tokens, 0.05)))
    judge.report("shifted by 0.5", tampered(honest, many, partial(shift_logprobs, 0.5)))
    judge.report("a reward", tampered(honest, many, claim_a_reward))
    judge.report("one token edited", tampered(honest, some, partial(edit_tokens, 0)))
    judge.report("one likely token swapped", tampered(honest, some, swap_a_likely_token))
    judge.report("shifted by 0.25", tampered(honest, some, partial(shift_logprobs, 0.25)))
    for slack in (1.0, 0.5):
        with patch.object(GumbelMaxSampler, "sample", partialmethod(sample_steered, slack)):
            payloads = sample(model, data, rows[:some])
        judge.report(f"steered by up to {slack}", payloads)
    for bits in (8, 4):
        judge.report(f"{bits}-bit weights", sample(model, data, rows[:some], bits=bits))


def main():
    """Train the models, and report each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of groups")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for another run")
    arguments = parser.parse_args()
    many = round(200 * arguments.scale)
    some = round(50 * arguments.scale)
    rows = random.Random(arguments.scale).sample(range(1000), 5 * many)
    with ExitStack() as stack:
        folder = arguments.folder
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        checkpoints = make_checkpoints(folder)
        stack.enter_context(quick_bfloat16())
        judge = Judge(stack, checkpoints.first, checkpoints.data)
        report_all(judge, checkpoints, rows, many, some)


if __name__ == "__main__":
    main()
