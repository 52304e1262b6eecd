"""Studies are made of many runs: `treadle train --seeds` and `treadle tune`.

The command's own process decides what to try next, and alone writes `study.json`. The work itself
is done in *jobs*, which are functions without arguments that a pool runs side by side.

- `seeds` trains one recipe with several seeds.
- `tuning` is the command `tune`. For a recipe it uses `search`, whose `trials` lie in a `space`,
  and then `comparison`, which tests the winner on fresh seeds.
- For a controller it uses `controller_search`, which moves the `controller_numbers`.
- `pools`, `job_process` and `ray_pool` run the jobs.
"""
