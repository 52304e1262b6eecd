"""Logged experience, for offline RL and as demonstrations. Nothing here imports torch.

`reading.read_log` turns whatever the setting `data` names into a `Log` of checked transitions. A
Minari dataset has its episodes in order already. A table, as a machine's logger or a spreadsheet
exports it, goes through these stages:

1. `tables` opens it as columns of cells. If it has a row for each reading of a tag, `tags` gives
   each tag a column.
2. `columns` finds which of them hold the observation, the action, the reward and the time.
3. `steps` reads those as arrays, with `numbers` and `times` to parse the cells. It notes the rows
   that have a bad cell, or that fail one of the user's `conditions`.
4. `ordered_steps` puts the rows in the order of time, which `ordering` works out. It marks each
   place where a row does not follow from the one before, and `order_warnings` reports it.
5. `stretches` leaves out the noted rows, and cuts the log there.
6. `transitions` pairs each row with the observation that it led to, and `rewards` calls the
   user's reward function on the pair.
7. `past_steps` adds the steps before each, if the policy has lags.
8. `log` checks the transitions against the spaces, and packs them for a learner.

A transition across a gap, or between the rows of two machines, would teach dynamics that do not
exist, and no metric would show it. So where the order is in doubt, the log is cut or refused.
"""
