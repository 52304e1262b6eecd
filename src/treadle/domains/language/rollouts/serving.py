"""Runs the HTTP service of `treadle rollout --serve`.

The modules that sample import torch, which is slow. They are imported after the settings have been
checked and the port has been taken.
"""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NoReturn

from treadle.console.terminal import Terminal
from treadle.domains.language.rollouts.planning import RolloutPlan, model_recipe
from treadle.domains.language.rollouts.routes import RolloutServer
from treadle.domains.language.rollouts.rows import RolloutInputs
from treadle.errors import UserError
from treadle.runtime.groups import TRAIN
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import TOKEN_VARIABLE
from treadle.runtime.system.signals import StopRequest

if TYPE_CHECKING:
    from treadle.domains.language.rollouts.jobs import RolloutService

# With nothing to sample, a request to stop is noticed within this time.
IDLE_SECONDS = 0.1


def serve_rollouts(plan: RolloutPlan) -> NoReturn:
    """Answer clients until Ctrl-C or SIGTERM raises `Interrupted`."""
    destination = plan.destination
    if destination.out:
        raise UserError("With --serve the episodes go to the clients. Remove --out.")
    token = server_token(destination.host)
    with ExitStack() as stack:
        terminal = stack.enter_context(Terminal())
        server = RolloutServer(destination.host, destination.port, token)
        stack.enter_context(closing(server))
        service = start_service(plan, terminal, stack)
        stop_request = stack.enter_context(StopRequest(terminal.show_stopping))
        server.service = service
        key = f", for the key in {TOKEN_VARIABLE}" if token else ""
        terminal.say(f"Serving rollouts at {server.url}{key}")
        terminal.show_activity("serving")
        while True:
            stop_request.check()
            server.run_calls(wait_seconds=0 if service.is_busy else IDLE_SECONDS)
            if service.is_busy:
                service.step()


def start_service(plan: RolloutPlan, terminal: Terminal, stack: ExitStack) -> "RolloutService":
    """Start the user's code and load the models. The `stack` closes them."""
    inputs = stack.enter_context(closing(RolloutInputs(plan, terminal)))
    terminal.show_activity("loading the model")
    from treadle.domains.language.rollouts.jobs import RolloutService
    from treadle.domains.language.rollouts.models import RolloutModels
    from treadle.domains.language.rollouts.records import EpisodeRecords
    from treadle.domains.language.rollouts.runner import RolloutRunner

    models = RolloutModels(model_recipe(inputs.recipe), {TRAIN: inputs.examples}, terminal.warn)
    sampler, description = models.load(stack, terminal.say)
    records = EpisodeRecords(inputs, models, plan.settings, fingerprints=None)
    runner = RolloutRunner(sampler, inputs, plan.settings, records)
    terminal.say(f"Loaded {description}")
    return RolloutService(inputs, models, runner, plan.settings.samples, terminal.warn)
