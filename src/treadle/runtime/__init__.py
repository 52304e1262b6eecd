"""The training loop, and what it keeps on disk. Nothing here knows what a language model is.

The modules at this level are the loop itself: start with `loop`. The packages serve it:

- `transfer` carries weights from the learner to workers in other processes.
- `storage` is the run folder, with its logs, checkpoints and exported model.
- `metrics` scores evaluations, ranks them, and keeps the timeline.
- `security` keeps secrets out of all that is stored, and checks a server's token.
- `system` deals with the machine: devices, memory, signals, threads and sockets.
"""
