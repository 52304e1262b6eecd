"""The kinds of policy that Treadle trains. Each folder fits one kind to the loop and the commands.

To add a domain, write a `DomainType` (domain_type.py), whose `open` yields a `Domain` (base.py),
and give it a line in registry.py.
"""
