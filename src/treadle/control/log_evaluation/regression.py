"""Ensembles of small networks, each on top of a linear fit."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import softplus

from treadle.control.learners.optimiser import FlatAdam
from treadle.native.recording import Recorded
from treadle.runtime.system.ranks import Ranks

MEMBERS = 5
WIDTH = 64  # of each of the two hidden layers
BATCH_SIZE = 128
PEAK_LR = 5e-3
MOST_UPDATES = 3000
MOST_EPOCHS = 40  # so that a small log is not learned by heart

BOOTSTRAP_BLOCK = 20  # neighbouring rows that are drawn together, since they are much alike
RIDGE = 1e-7  # for each row. It only keeps inputs that repeat each other from breaking the fit
REWEIGHTINGS = 8
# In standard deviations of the errors. The robust loss is squared below it, and absolute above.
ROBUST_KNEE = 0.1

# The penalty for each input that a sparse network uses, by the length of that input's weights.
INPUT_PENALTY = 1e-3

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Networks(nn.Module):
    """Dense networks side by side, from [members, batch, inputs] to [members, batch, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in pairwise([inputs, WIDTH, WIDTH, outputs]):
            draws = 2 * torch.rand(members, fan_in + 1, fan_out, generator=generator) - 1
            draws /= math.sqrt(fan_in)
            self.weights.append(draws[:, 1:].clone())
            self.biases.append(draws[:, :1].clone())
        # The same parameters in a plain list, which is much quicker to go through.
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return each member's outputs."""
        for index, (weight, bias) in enumerate(self._layers):
            if index > 0:
                values = values.relu()
            values = torch.baddbmm(bias, values, weight)
        return values

    def input_sizes(self) -> torch.Tensor:
        """Return the length of each input's weights, [members, inputs]."""
        first_weights, _ = self._layers[0]
        sizes: torch.Tensor = (first_weights.square().sum(2) + 1e-8).sqrt()
        return sizes

    def new_optimiser(self) -> FlatAdam:
        """Return Adam without clipping, under which no member's steps depend on another's."""
        return FlatAdam(self.parameters(), math.inf, Ranks.alone())


class Regression:
    """An ensemble that predicts numbers. Each member is fitted to its own bootstrap sample.

    A plant is often close to linear, and a linear fit is exact where a column only repeats an
    earlier one. The networks learn what it leaves over.
    """

    def __init__(
        self,
        inputs: torch.Tensor,
        targets: torch.Tensor,
        generator: torch.Generator,
        *,
        robust: bool,
    ) -> None:
        """Fit [rows, inputs] to [rows, outputs]: their median if `robust`, or else their mean."""
        samples = _bootstrap(len(inputs), generator)
        weights = torch.ones(len(inputs))
        if robust:
            weights = _robust_weights(inputs, targets)
        fits = [least_squares(inputs[rows], targets[rows], weights[rows]) for rows in samples]
        self._linear = torch.stack(fits)  # [members, inputs + 1, outputs]

        errors = targets - self._linear_part(inputs.expand(MEMBERS, -1, -1))
        self._error_size = errors.square().mean((0, 1)).sqrt().clamp(min=1e-12)
        loss = _robust_loss if robust else _squared_loss
        self._networks = _train(inputs, errors / self._error_size, samples, loss, generator)

    def _linear_part(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self._linear[:, -1:], inputs, self._linear[:, :-1])

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return [members, rows, outputs], for [members, rows, inputs] or for [rows, inputs]."""
        inputs = inputs.expand(MEMBERS, -1, -1)
        return self._linear_part(inputs) + self._error_size * self._networks.forward(inputs)


class SparseRegression:
    """An ensemble that predicts the mean of one number, from as few of its inputs as it can.

    An input that only goes along with the right ones in the log would mislead under another policy.
    """

    def __init__(
        self, inputs: torch.Tensor, targets: torch.Tensor, generator: torch.Generator
    ) -> None:
        """Fit [rows, inputs] to [rows], which must vary."""
        self._std, self._mean = torch.std_mean(targets)
        scaled = ((targets - self._mean) / self._std)[None, :, None].expand(MEMBERS, -1, -1)
        samples = _bootstrap(len(inputs), generator)
        self._networks = _train(inputs, scaled, samples, _squared_loss, generator, is_sparse=True)

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return [members, rows], for [members, rows, inputs]."""
        return self._mean + self._std * self._networks.forward(inputs)[:, :, 0]


class SparseClassification:
    """An ensemble that predicts the probability of an event, from as few inputs as it can."""

    def __init__(
        self, inputs: torch.Tensor, happened: torch.Tensor, generator: torch.Generator
    ) -> None:
        """Fit [rows, inputs] to [rows] of true or false."""
        # Events may be so rare that a batch would hold none. So they are drawn more often, and the
        # odds are put right afterwards.
        events = happened.nonzero()[:, 0]
        repeats = max(1, len(happened) // (10 * len(events)))
        self._log_repeats = math.log(repeats)
        rows = torch.cat([torch.arange(len(happened)), events.repeat(repeats - 1)])
        targets = happened.float()[None, :, None].expand(MEMBERS, -1, -1)
        samples = rows.repeat(MEMBERS, 1)
        self._networks = _train(inputs, targets, samples, _logistic_loss, generator, is_sparse=True)

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return [members, rows], for [members, rows, inputs]."""
        logits = self._networks.forward(inputs)
        return (logits[:, :, 0] - self._log_repeats).sigmoid()


def least_squares(
    inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted linear fit, [inputs + 1, outputs]. Its last row is the intercept."""
    design = torch.cat([inputs, torch.ones(len(inputs), 1)], 1).double()
    weighted = design.T * (weights / weights.sum())
    gram = weighted @ design + RIDGE * torch.eye(design.shape[1])
    solution: torch.Tensor = torch.linalg.solve(gram, weighted @ targets.double())
    return solution.float()


def linear_errors(inputs: torch.Tensor, targets: torch.Tensor, fit: torch.Tensor) -> torch.Tensor:
    """Return what a fit of `least_squares` leaves of the targets."""
    return targets - inputs @ fit[:-1] - fit[-1]


def _robust_weights(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the rows' weights under which least squares minimises about the absolute errors."""
    weights = torch.ones(len(inputs))
    for _ in range(REWEIGHTINGS):
        errors = linear_errors(inputs, targets, least_squares(inputs, targets, weights))
        relative_squares = errors.square() / errors.square().mean(0).clamp(min=1e-12)
        weights = (relative_squares.mean(1) + ROBUST_KNEE**2).rsqrt()
    return weights


def _bootstrap(rows: int, generator: torch.Generator) -> torch.Tensor:
    """Draw the numbers of about so many rows for each member, [members, rows]."""
    blocks = math.ceil(rows / BOOTSTRAP_BLOCK)
    firsts = torch.randint(rows, (MEMBERS, blocks, 1), generator=generator)
    return (firsts + torch.arange(BOOTSTRAP_BLOCK)).flatten(1) % rows


def _train(
    inputs: torch.Tensor,
    targets: torch.Tensor,
    samples: torch.Tensor,
    loss: Loss,
    generator: torch.Generator,
    *,
    is_sparse: bool = False,
) -> Networks:
    """Fit each member to its `targets`, [members, rows, outputs], on its `samples` of the rows."""
    networks = Networks(MEMBERS, inputs.shape[1], targets.shape[2], generator)
    optimiser = networks.new_optimiser()
    flat_targets = targets.flatten(0, 1)
    member_offsets = len(inputs) * torch.arange(MEMBERS)[:, None]

    def update(rows: torch.Tensor, target_rows: torch.Tensor, lr: torch.Tensor) -> None:
        batch = inputs.index_select(0, rows).view(MEMBERS, BATCH_SIZE, -1)
        wanted = flat_targets.index_select(0, target_rows).view(MEMBERS, BATCH_SIZE, -1)
        total = loss(networks.forward(batch), wanted).mean()
        if is_sparse:
            total = total + INPUT_PENALTY * networks.input_sizes().sum(1).mean()
        optimiser.minimise(total, lr)

    recorded_update = Recorded(update)
    updates = min(MOST_UPDATES, math.ceil(MOST_EPOCHS * len(inputs) / BATCH_SIZE))
    for lr in torch.linspace(PEAK_LR, 0, updates):
        places = torch.randint(samples.shape[1], (MEMBERS, BATCH_SIZE), generator=generator)
        rows = samples.gather(1, places)
        recorded_update(rows.flatten(), (rows + member_offsets).flatten(), lr)
    return networks


def _squared_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (outputs - targets).square()


def _robust_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return ((outputs - targets).square() + ROBUST_KNEE**2).sqrt()


def _logistic_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return softplus(logits) - logits * targets
