"""Other projects' collections of environments, which a recipe names as `CATALOGUE:NAME`.

`table.py` lists them, and says what each one's module provides.
"""
