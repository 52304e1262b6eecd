"""Makes the environments that these tests need. They would do it too, but then have to wait."""

from treadle.tasks.catalogues import gem_envs, inspect_tasks, nemo_gym_servers, verifiers_tasksets
from treadle.tasks.catalogues.installing import Packages, interpreter

OPENENV = Packages("openenv", ("openenv>=0.10,<0.11",))
# Only its loader of tasks and its template are used.
HARBOR = Packages(
    "harbor",
    ("harbor==0.26.0",),
    python=">=3.12",
    left_out=("litellm", "supabase", "fastmcp", "fastapi", "uvicorn", "cryptography", "dirhash"),
)
ALL = [
    gem_envs.PACKAGES,
    OPENENV,
    HARBOR,
    inspect_tasks.PACKAGES,
    nemo_gym_servers.PACKAGES,
    verifiers_tasksets.PACKAGES,
]

if __name__ == "__main__":
    for packages in ALL:
        interpreter(packages)
