"""`treadle eval` in an environment, for one policy or controller or for several on the same seeds.

`command` is the way in. The playing and the figures are in `treadle.control.evaluation`.
"""
