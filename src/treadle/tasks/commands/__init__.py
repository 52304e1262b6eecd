"""Runs an agent's command line in a sandbox that holds its code and reaches the gateway.

`task.py` is the task, and `running.py` starts the process. `dependencies.py` and `agent_files.py`
decide which files it needs, and `filesystem.py` mounts them. `forwarding.py` and `entry.py` lead
it to the gateway. `known_clients.py` has the settings that well-known agents need.
"""
