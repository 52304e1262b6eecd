"""Writes the runs of format 1 whose checkpoints hold plans of strategies and verified rollouts.

It was run once, with the code of release 1.0, in the folder that `make_runs.py` had written.
"""

import os
import subprocess
import sys

from make_runs import LANGUAGE

import treadle

ADDRESS = "127.0.0.1:8765"
COMMON = LANGUAGE | {"lora_rank": 2, "staleness": 2, "steps": 20, "eval_data": None}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["TREADLE_TOKEN"] = "made-for-a-stored-run-0123456789"

    # After six steps the rows come round again, so the plans hold drafts.
    treadle.train(
        **COMMON,
        sampling="cross_policy",
        reuse="replay,successes,spec_rl",
        pass_threshold=0.2,
        on_step=lambda line: line["step"] == 6,
        out="runs/strategies",
    )

    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "treadle",
            "worker",
            "--join",
            f"http://{ADDRESS}",
            "--name",
            "first",
        ]
    ):
        treadle.train(
            **COMMON,
            reuse="replay",
            listen=ADDRESS,
            verify=True,
            on_step=lambda line: line["step"] == 3,
            out="runs/verified",
        )
