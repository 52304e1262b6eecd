"""Quicker ways to compute what the plain networks define. Skip them on a first reading.

Small networks spend less time computing than starting operations, so each module here starts fewer
or cheaper ones. Each has one caller and a switch, `ENABLED`, with which
`benchmarks/control_networks.py` measures what it is worth.
"""
