"""The origins that experimental methods give to episodes. A learner reads only this of them."""

from treadle.lm.trajectory import OriginTraits

# `cross_policy` had older weights sample part of the episode, so no staleness bound applies.
OLDER = "older"
OLDER_TRAITS = OriginTraits(metric="replayed", is_rollout=True, allowed_by="older_share")

# Another run of a swarm sampled the episode.
FOREIGN = "foreign"
FOREIGN_TRAITS = OriginTraits(metric="foreign", has_own_logprobs=False)
