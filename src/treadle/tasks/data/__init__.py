"""Reads a run's data, in two steps.

`load.load_rows` turns files, Hub ids or Python objects into rows, which are dictionaries. The
functions of `layouts` then find each row's prompt and answer, and return an `examples.Example`.
"""
