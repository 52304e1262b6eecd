"""Plans a run's memory from the model's shapes, before any weight is loaded.

`sizes` counts what a model has. `needs` turns that into the bytes that a process holds, for good
and in each pass. `plan` divides a device's memory by those, and `shortage` says what to change when
they do not fit.
"""
