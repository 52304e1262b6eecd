"""Turns logits into tokens. One uniform number decides each token, so a seed decides a reply."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.errors import RunFailed
from treadle.lm.candidates import Candidates
from treadle.lm.engine.gumbel import CHECKS_PER_TOKEN, draw_checkably
from treadle.lm.engine.requests import Generation, Ranking, Request, Sampling
from treadle.lm.model.compiled.library import kernels_for, why_unusable
from treadle.lm.model.head import LEAST_LOGPROB
from treadle.native.program import as_rows
from treadle.runtime.system.machine import to_device

# A token that has this much of the allowed tokens' probability was not chosen, but forced.
FORCED_PROBABILITY = 0.9
# Below this, sampler and learner would disagree by rounding alone.
LEAST_CHOSEN_LOGPROB = -15.0


class SampledToken(NamedTuple):
    """A token, with its log-probability under the distribution that it was drawn from."""

    token: int
    logprob: float
    check_logprobs: list[float]  # empty unless the sampling is checkable; see `gumbel`
    candidates: Candidates | None = None  # if the sampling asks for them
    ranking: Ranking | None = None  # if the request has `top_logprobs`


def sample_next_tokens(
    generations: Sequence[Generation], logits: torch.Tensor
) -> list[SampledToken]:
    """Draw each generation's next token from its row of logits [generations, vocabulary]."""
    if not generations:
        return []
    samplings = [generation.request.sampling for generation in generations]
    samples = read_samples(draw_next_tokens(generations, logits), samplings, logits.shape[1])
    for row, generation in enumerate(generations):
        if generation.request.constraint:
            samples[row] = _obey_constraint(generation, samples[row], logits[row])
        if generation.request.top_logprobs is not None:
            ranking = _rank(generation.request, samples[row].token, logits[row])
            samples[row] = samples[row]._replace(ranking=ranking)
    return samples


def draw_next_tokens(generations: Sequence[Generation], logits: torch.Tensor) -> torch.Tensor:
    """Draw without waiting for the device, and without constraints. The first row has the tokens.

    All results are one tensor, so that `read_samples` waits for the device only once.
    """
    samplings = [generation.request.sampling for generation in generations]
    draws = [generation.next_draw() for generation in generations]
    return _draw(logits, samplings, np.array(draws, np.float64))


def sample(
    logits: torch.Tensor, samplings: Sequence[Sampling], draws: Sequence[float]
) -> list[SampledToken]:
    """Draw a token from each row of logits [rows, vocabulary], by a uniform number in [0, 1)."""
    drawn = _draw(logits, samplings, np.array(draws, np.float64))
    return read_samples(drawn, samplings, logits.shape[1])


def read_samples(
    drawn: torch.Tensor, samplings: Sequence[Sampling], vocabulary: int
) -> list[SampledToken]:
    """Turn the columns of what was drawn into Python's values."""
    samples = []
    for (token, probability, *others), sampling in zip(drawn.T.tolist(), samplings, strict=True):
        if not probability > 0:
            raise RunFailed("The model's logits are not finite. Lower lr, or try --dtype float32.")
        checks = CHECKS_PER_TOKEN if sampling.is_checkable else 0
        candidates = None
        if sampling.candidates:
            candidates = _read_candidates(others[checks:], min(sampling.candidates, vocabulary))
        samples.append(SampledToken(int(token), math.log(probability), others[:checks], candidates))
    return samples


def _draw(logits: torch.Tensor, samplings: Sequence[Sampling], draws: np.ndarray) -> torch.Tensor:
    """Return float32 [2 or more, rows]: tokens and their probabilities.

    After those come any values to check, and then any candidates' ids and log-probabilities.
    """
    distinct_samplings = dict.fromkeys(samplings)
    if len(distinct_samplings) == 1:
        return _draw_alike(logits, samplings[0], draws)

    most_candidates = max(sampling.candidates for sampling in distinct_samplings)
    height = 2 + CHECKS_PER_TOKEN + 2 * most_candidates
    results = logits.new_zeros(height, len(logits), dtype=torch.float32)
    for sampling in distinct_samplings:
        rows = np.flatnonzero([other == sampling for other in samplings])
        device_rows = to_device(rows, logits.device)
        part = _draw_alike(logits.index_select(0, device_rows), sampling, draws[rows])
        results[: len(part)].index_copy_(1, device_rows, part)
    return results


def _draw_alike(logits: torch.Tensor, sampling: Sampling, draws: np.ndarray) -> torch.Tensor:
    """Do as `_draw` does, for rows that share their sampling settings."""
    if not sampling.candidates:
        return _draw_tokens(logits, sampling, draws)

    assert sampling.temperature > 0, "candidates are for training, which is never greedy"
    count = min(sampling.candidates, logits.shape[1])
    top_logits, candidates = logits.topk(count)  # [rows, candidates]
    top_logits = top_logits.float() / sampling.temperature
    if sampling.draws_from_candidates:
        # The token is drawn from the recorded ones, so that a tie at the edge lets in no other.
        logprobs = _truncate(top_logits, sampling).log_softmax(-1)
        results = _draw_tokens(logprobs, Sampling(), draws)
        places = results[0].long()
        results[0] = candidates.gather(1, places[:, None])[:, 0]
    else:
        results = _draw_tokens(logits, sampling, draws)
        # The drawn token gives the softmax's denominator, which saves a pass over the vocabulary.
        drawn_logits = logits.gather(1, results[0, :, None].long()).float() / sampling.temperature
        logprobs = top_logits - drawn_logits + results[1, :, None].log()
    return torch.cat([results, candidates.T.float(), logprobs.T])


def _read_candidates(values: list[float], count: int) -> Candidates:
    """Take `count` ids and as many log-probabilities, without the tokens that were ruled out."""
    candidates = Candidates([], [])
    for token, logprob in zip(values[:count], values[count : 2 * count], strict=True):
        if logprob > LEAST_LOGPROB:
            candidates.tokens.append(int(token))
            candidates.logprobs.append(logprob)
    return candidates


def _draw_tokens(logits: torch.Tensor, sampling: Sampling, draws: np.ndarray) -> torch.Tensor:
    """Return float32 [2 or more, rows]: tokens, their probabilities and any values to check."""
    if sampling.is_checkable:
        return draw_checkably(logits, sampling.temperature, draws.tolist())

    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logits = _truncate(logits, sampling)
    if why_unusable(logits.device, logits.dtype) is None:
        results = torch.empty(2, len(logits))
        uniform = None if sampling.temperature == 0 else torch.from_numpy(draws)
        kernels_for(logits.dtype).call("draw", as_rows(logits), uniform, results)
        return results

    probabilities = logits.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # Take the first token whose cumulative probability reaches a point in (0, total]. That
        # token cannot have probability zero.
        cumulative = probabilities.cumsum(-1)
        shares = to_device((1 - draws).astype(np.float32), logits.device)
        points = shares[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points).clamp(max=logits.shape[1] - 1)
    return torch.cat([tokens.float(), probabilities.gather(1, tokens)], dim=1).T


def _truncate(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Return the logits with minus infinity for the tokens outside top-k and top-p."""
    if 0 < sampling.top_k < logits.shape[1]:
        lowest_kept = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        is_beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(is_beyond.scatter(1, order, is_beyond), -torch.inf)
    return logits


def _obey_constraint(
    generation: Generation, sampled: SampledToken, logits: torch.Tensor
) -> SampledToken:
    """Return the sampled token if it is allowed, or else draw among the allowed ones.

    The logits [vocabulary] are narrowed only after a forbidden draw, which is rare in a model that
    knows the format. A second draw that had no real choice is marked as forced. Any other is
    trained on, or a model that is bad at the format could never learn which tool to call.
    """
    constraint = generation.request.constraint
    assert constraint is not None
    if constraint.take(sampled.token):
        return sampled
    sampling = generation.request.sampling
    allowed_logits = constraint.narrowed(logits)[None]
    (allowed,) = sample(allowed_logits, [sampling], [generation.random.random()])
    constraint.take(allowed.token)

    had_a_choice = allowed.logprob < math.log(FORCED_PROBABILITY)
    if had_a_choice and sampling.draws_from_all_tokens:
        # The learner knows no grammar, so this is the log-probability among all tokens. The two
        # differ by the share of the allowed ones, whose gradient cancels within a group.
        logprobs = (logits.float() / sampling.temperature).log_softmax(-1)
        logprob = float(logprobs[allowed.token])
        if logprob > LEAST_CHOSEN_LOGPROB:
            return sampled._replace(token=allowed.token, logprob=logprob)
    generation.forced.append(len(generation.tokens))
    return sampled._replace(token=allowed.token, logprob=0.0)


def _rank(request: Request, token: int, logits: torch.Tensor) -> Ranking:
    """Rank the tokens under the distribution that was sampled, from the logits [vocabulary].

    Greedy sampling has no distribution, so it gives the model's own, at temperature 1.
    """
    sampling = request.sampling
    scaled = logits[None].float() / (sampling.temperature or 1)
    if sampling.draws_from_candidates:
        scaled = _truncate(scaled, Sampling(top_k=sampling.candidates))
    logprobs = _truncate(scaled, sampling).log_softmax(-1)[0]
    top_logprobs, top_tokens = logprobs.topk(min(request.top_logprobs or 0, len(logprobs)))
    pairs = zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True)
    likeliest = [(other, logprob) for other, logprob in pairs if logprob > LEAST_LOGPROB]
    return Ranking(logprobs[token].item(), likeliest)
