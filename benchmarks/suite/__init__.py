"""The learning suite: small tasks that fail in different ways, and a runner that compares methods.

`tasks.py` defines the tasks and `arms.py` the methods. `runner.py` trains and scores them, and
`report.py` reads the results. `stand_in.py` pretrains a tiny model on `corpus.py`, on which a run
takes seconds. docs/learning-suite.md describes the method.
"""
