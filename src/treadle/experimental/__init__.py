"""Methods that have shown no gain in Treadle's benchmarks, or have not been measured.

They are tested, and are chosen by name like any other. The rest of Treadle never imports them: it
asks `treadle.runtime.extensions` for the entries of a seam, and that reads the table below. A
method moves into the core once a benchmark over several seeds shows that it helps.
"""

# For each seam, its entries by name, as "module:attribute" within this package.
ENTRIES: dict[str, dict[str, str]] = {
    # A language model's learner.
    "preset": {"sao": "presets:SAO"},
    "advantage": {"adaptive_gae": "sao:adaptive_gae"},
    "loss": {
        "window": "sao:window",
        "dppo": "lag_losses:dppo",
        "score_centering": "lag_losses:score_centering",
        "maspo": "variety_losses:maspo",
        "apo": "variety_losses:apo",
    },
    # These are named after the setting that turns them on, and are given its value.
    "advantage_transform": {"credit.duration_cap": "duration_weighting:DurationWeighting"},
    "call_filter": {"high_entropy_share": "entropy_filter:EntropyFilter"},
    "critic_freezer": {"critic_attention": "sao:AttentionFreezer"},
    # Strategies, by the setting that lists them.
    "select": {"dots": "selection:dots", "hard_focus": "selection:hard_focus"},
    "sampling": {
        "coba": "budgets:Coba",
        "e3": "budgets:E3",
        "e3_temperature": "entropy_control:E3Temperature",
        "ar3po": "ar3po:Ar3po",
        "ruscarl": "hints:Ruscarl",
        "g2rpo_a": "hints:G2rpoA",
        "cross_policy": "older_weights:CrossPolicy",
    },
    "supervise": {"entropulse": "entropy_control:Entropulse"},
    "reuse": {"successes": "ar3po:Successes", "spec_rl": "spec_rl:SpecRl"},
    "keep": {"roc": "roc:Roc"},
    # What these strategies put into specs, calls and trajectories. See `lm/rollout/extras.py`.
    "spec_extra": {
        "temperature": "entropy_control:TEMPERATURE",
        "hint": "hints:HINT",
        "lead": "hints:LEAD",
        "older_share": "older_weights:OLDER_SHARE",
        "seed_epoch": "spec_rl:SEED_EPOCH",
        "draft": "spec_rl:DRAFT",
    },
    "call_extra": {"drafted": "spec_rl:DRAFTED"},
    "origin": {"older": "origins:OLDER_TRAITS", "foreign": "origins:FOREIGN_TRAITS"},
    # A language model's worker. These are named after the strategy that needs them.
    "sampler": {"cross_policy": "older_weights:OlderWeightsSampler"},
    "engine": {"spec_rl": "drafts:DraftingEngine"},
    # Settings that belong in one of the core's lists of settings. Only their names are read.
    "not_for_sft": {"high_entropy_share": "settings:ExperimentalLearnerSettings"},
    "fixed_setting": {"critic_attention": "settings:ExperimentalLearnerSettings"},
    "secret_setting": {"peers": "settings:SwarmSettings"},
    "network_setting": {
        "share_at": "settings:SwarmSettings",
        "peers": "settings:SwarmSettings",
        "foreign_share": "settings:SwarmSettings",
    },
    # These add a strategy to a run. Each is named after a setting that turns it on.
    "added_strategy": {"share_at": "swarm:join_swarm", "peers": "swarm:join_swarm"},
    # Rows for the table in `config/compatibility.py`, and checks of a run that others connect to.
    "conflicts": {"experimental": "compatibility:CONFLICTS"},
    "network_check": {"swarm": "compatibility:check_swarm"},
    # Control.
    "control_algorithm": {"mrq": "mrq:MRQ"},
    "control_add_on": {"curiosity": "curiosity:with_curiosity"},
}
