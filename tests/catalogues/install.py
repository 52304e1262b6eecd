"""Makes the environments that these tests need. They would do it too, but then have to wait."""

from treadle.tasks.catalogues.installing import Packages, interpreter

OPENENV = Packages("openenv", ("openenv>=0.10,<0.11",))
ALL = [
    OPENENV,
]

if __name__ == "__main__":
    for packages in ALL:
        interpreter(packages)
