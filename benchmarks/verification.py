"""What `--verify` rejects, with the real model part-way through the quickstart. It uses the real examiner."""

import argparse
import copy
import json
import math
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partialmethod
from pathlib import Path
from unittest.mock import patch

import numpy as np
from bfloat16 import quick_bfloat16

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
from treadle.runtime.machine import ProcessRole, computing
from treadle.runtime.transfer.publisher import Publisher
from treadle.runtime.weights import Weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_ONCE, STEPS = 16, 20
rng = random.Random(0)


def checkpoints(folder):
    """Two that are one step apart, and the rows."""
    if not (folder / "second").exists():
        treadle.train(
            treadle.init("orders", folder / "orders"),
            eval_data=None,
            steps=STEPS,
            out=folder / "run",
        )
        treadle.export(folder / "run", folder / "first")
        treadle.export(treadle.resume(folder / "run", steps=STEPS + 1).path, folder / "second")
    return str(folder / "first"), str(folder / "second"), str(folder / "orders/train.jsonl")


def loaded(stack, model, data, dtype):
    recipe = LanguageRecipe(
        model=model, data=data, reward="none", max_tokens=12, verify=True, inline=True, dtype=dtype
    )
    job = LanguageDomain(recipe, *stack.enter_context(checked_inputs(recipe)))
    job.take_seat(ProcessRole(learns=False), print)
    return job, job.load(print, stack)


def leases(rows):
    return [
        [Lease(row, Work(TRAIN, row, 0), 0, math.inf) for row in rows[n : n + AT_ONCE]]
        for n in range(0, len(rows), AT_ONCE)
    ]


def rounded(weight, bits):
    """Symmetrically, in groups of 64."""
    groups = weight.float().reshape(-1, 64)
    step = groups.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view_as(weight)


def sampled(model, data, rows, dtype="bfloat16", threads=None, bits=None):
    """Each row's payload."""
    with ExitStack() as stack, computing(threads, deterministic=False):
        _, policy = loaded(stack, model, data, dtype)
        worker, payloads = policy.worker(weights := Weights(policy.dtype)), {}
        tensors = [
            (name, own.bfloat16()) for name, own in trainable(policy.model.model).items()
        ]  # as a run sends them
        weights.publish(
            0,
            {name: rounded(own, bits) if bits and "proj" in name else own for name, own in tensors},
        )
        for batch in leases(rows):
            for lease in batch:
                worker.start(lease)
            while not all(lease.id in payloads for lease in batch):
                payloads |= {
                    group.lease.id: codec().encode(group.payload) for group in worker.poll()
                }
        return payloads


def changed(payloads, count, change):
    """The first few for which `change` finds something to do."""
    copies = ((row, copy.deepcopy(payload)) for row, payload in payloads.items())
    kept = (
        (row, own)
        for row, own in copies
        if change([episode["calls"][0] for episode in own], own) is not False
    )
    return dict(pair for pair, _ in zip(kept, range(count), strict=False))


def edit(share):
    """At least one, and never a reply's last, which would show in how it ends."""

    def change(calls, _):
        places = [(call, place) for call in calls for place in range(len(call["tokens"]) - 1)]
        for call, place in rng.sample(places, max(1, round(share * (len(places) + len(calls))))):
            call["tokens"][place] = rng.randrange(100, 49152)

    return change


def borrow(calls, _):
    """One reply gets another's first token, which the model finds likely."""
    if not (
        other := next((call for call in calls if call["tokens"][0] != calls[0]["tokens"][0]), None)
    ):
        return False
    calls[0]["tokens"][0] = other["tokens"][0]
    return True


def shift(by):
    return lambda calls, _: [
        call.update(logprobs=[own - by for own in call["logprobs"]]) for call in calls
    ]


def steered(races, slack):
    """A cheat that knows the code: it takes the second block whenever that loses by little. Its figures are true."""
    best = races._between.topk(2)
    blocks = best.indices.gather(1, (best.values[:, :1] - best.values[:, 1:] < slack).long())[:, 0]
    return blocks * races._side + (races._blocks[races._at, blocks] + races._within).argmax(-1)


class Judge:
    def __init__(self, stack, model, data):
        job, policy = loaded(stack, model, data, "bfloat16")
        verifier, publisher, self._found = (
            build_verifier(policy.model),
            Publisher(policy.dtype, 1),
            [],
        )
        distances, self._validator = verifier.distances, build_validator(job, {}, verifier, print)
        verifier.distances = lambda *given: self._found.extend(found := distances(*given)) or found
        self._validator.offer(
            [publisher.publish(0, trainable(policy.model.model))],
            lambda _, key: publisher.read(key),
        )

    def report(self, name, payloads):
        """`by_tokens_alone` is what would be caught of a cheat that computed true figures for its edited text."""
        verdicts, self._found, started = [], [], time.perf_counter()
        for batch in leases(list(payloads)):
            for lease in batch:
                self._validator.describe(lease)
                self._validator.examine(lease, f"{name}/{lease.id}", payloads[lease.id])
            while self._validator.busy:
                verdicts += self._validator.poll()
        line = {
            "case": name,
            "groups": len(payloads),
            "rejected": sum(isinstance(own, Rejection) for own in verdicts),
        }
        line |= {
            "by_tokens_alone": sum(
                own.deficit > LIMITS.deficit or own.mean_deficit > LIMITS.mean_deficit
                for own in self._found
            )
        }
        records = RunningDistances()  # had one worker sent them all
        verdicts = [records.judge("", own)[0] for own in self._found]
        line["barred_at"] = next((place + 1 for place, own in enumerate(verdicts) if own > 1), None)
        line["largest_distance"] = round(max(verdicts, default=0), 2)
        line["seconds_a_group"] = round((time.perf_counter() - started) / len(payloads), 3)
        for key, values in zip(
            Distances._fields, np.abs(self._found).T if self._found else (), strict=False
        ):
            line[key] = np.quantile(values, [0, 0.5, 1]).round(3).tolist()
        print(json.dumps(line), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of groups")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for another run")
    arguments = parser.parse_args()
    many, some = (round(arguments.scale * count) for count in (200, 50))
    rows = random.Random(arguments.scale).sample(range(1000), 5 * many)
    with ExitStack() as stack:
        model, neighbour, data = checkpoints(
            arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        stack.enter_context(quick_bfloat16())
        judge = Judge(stack, model, data)
        judge.report("honest", honest := sampled(model, data, rows[3 * many // 2 :]))
        judge.report("honest, one thread", sampled(model, data, rows[: many // 2], threads=1))
        judge.report(
            "honest, float32", sampled(model, data, rows[many // 2 : 3 * many // 2], "float32")
        )
        judge.report("the next step's checkpoint", sampled(neighbour, data, rows[:some]))
        judge.report("the first checkpoint", sampled(MODEL, data, rows[:many]))
        judge.report("5% of the tokens edited", changed(honest, many, edit(0.05)))
        judge.report("shifted by 0.5", changed(honest, many, shift(0.5)))
        judge.report(
            "a reward", changed(honest, many, lambda _, episodes: episodes[0].update(reward=1.0))
        )
        judge.report("one token edited", changed(honest, some, edit(0)))
        judge.report("one likely token swapped", changed(honest, some, borrow))
        judge.report("shifted by 0.25", changed(honest, some, shift(0.25)))
        for slack in (1.0, 0.5):
            with patch.object(GumbelMaxSampler, "winners", partialmethod(steered, slack)):
                payloads = sampled(model, data, rows[:some])
            judge.report(f"steered by up to {slack}", payloads)
        for bits in (8, 4):
            judge.report(f"{bits}-bit weights", sampled(model, data, rows[:some], bits=bits))


if __name__ == "__main__":
    main()
