"""Actors and critics, from observations to actions and values.

`fused_mlp` and `numpy_forward` are quicker ways to compute what the plain networks define, so skip
them on a first reading. Small networks spend less time computing than starting operations, and
these two start fewer or cheaper ones. Each has one caller and a switch, `ENABLED`, with which
`benchmarks/control_networks.py` measures what it is worth.
"""
