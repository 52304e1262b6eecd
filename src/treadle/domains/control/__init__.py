"""Fits control policies to the loop and to the commands. `entry.py` is the way in."""
