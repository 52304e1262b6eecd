"""Writes an actor as one C99 file that needs no library, for a microcontroller.

`network` reads the actor's layers, and `source` fills the template `policy.c.jinja` with them.
`writing` then has `compiled` run the file, to check that it acts as the actor does.
"""
