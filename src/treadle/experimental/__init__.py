"""Methods that have shown no gain in Treadle's benchmarks, or have not been measured.

They are tested, and are chosen by name like any other. The rest of Treadle never imports them: it
asks `treadle.runtime.extensions` for the entries of a seam, and that reads the table below. A
method moves into the core once a benchmark over several seeds shows that it helps.
"""

# For each seam, its entries by name, as "module:attribute" within this package.
ENTRIES: dict[str, dict[str, str]] = {}
