"""Install a wheel, a git URL and each extra alone outside the checkout, and run an example with each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import tiny  # noqa: E402

FIRST_RUN = "treadle init && treadle train orders/recipe.toml --steps 2 && rm -r orders"  # with the real model
TINY = "treadle train --model ../tiny --steps 2 --prompts-per-step 2 --group-size 2 --max-tokens 4"
TINY += " --algorithm grpo --holdout 0"
POLE = "treadle train --env CartPole-v1 --steps 2"
CLONE = "treadle train --data log --algorithm bc --steps 2"
EXAMPLES = {
    "atari": "treadle train --env ALE/Pong-v5 --atari --steps 1 --num-envs 2 --rollout-steps 16 --eval-episodes 0",
    "control": f"{POLE} --out pole && treadle eval pole --video && treadle export pole",
    "datasets": f"python ../save_rows.py && {TINY} --data saved --reward f1",
    "gguf": "treadle export ../tiny --format gguf --out gguf",
    "math": f"{TINY} --data ../rows.jsonl --reward math",
    "mcp": f"{TINY} --data ../rows.jsonl --task ../with_mcp.py:play",
    "minari": f"{POLE} --out pole && treadle eval pole --record log && {CLONE}",
    "mlflow": f"{POLE} --log-to mlflow",
    "mujoco": "treadle train --env Hopper-v5 --steps 2",
    "openenv": "python ../with_openenv.py",
    "ray": f"{POLE} --workers 1",
    "reasoning-gym": f"{TINY} --data reasoning-gym:chain_sum --reward reasoning_gym",
    "svg": f"{TINY} --data ../drawings.jsonl --reward svg",
    "textarena": f"{TINY} --task textarena:Nim-v0",
    "tensorboard": f"{POLE} --log-to tensorboard",
    "trackio": f"TRACKIO_DIR=trackio {POLE} --log-to trackio",
    "wandb": f"WANDB_MODE=offline WANDB_ERROR_REPORTING=false {POLE} --log-to wandb",
}
EXCLUDED = ("excluded", "eval_excluded")
NAMES = ["git", "wheel", *EXAMPLES]
SQUARE = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 4 4"><rect width="2" height="2"/></svg>'
)
FILES = {
    "rows.jsonl": (json.dumps({"prompt": "1+1", "answer": "2"}) + "\n") * 4,
    "drawings.jsonl": (json.dumps({"prompt": "a square", "answer": SQUARE}) + "\n") * 4,
    "save_rows.py": "import datasets; datasets.Dataset.from_json('../rows.jsonl', cache_dir='c').save_to_disk('saved')",
    "adder.py": """
from mcp.server.mcpserver import MCPServer

server = MCPServer("adder")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
""",
    "with_mcp.py": """
import treadle

async def play(episode, row):
    return len((await episode.run(row["prompt"], tools=[treadle.MCP("python ../adder.py")])).text)
""",
    # A stand-in, since a real server's own packages would hide one that the extra lacks.
    "with_openenv.py": """
import json, threading, treadle
from websockets.sync.server import serve

def answer(socket):
    for text in socket:
        data = {"observation": "go", "reward": len(text), "done": json.loads(text)["type"] == "step"}
        socket.send(json.dumps({"type": "observation", "data": data}))

server = serve(answer, "127.0.0.1", 0)
threading.Thread(target=server.serve_forever, daemon=True).start()
options = {"url": f"http://127.0.0.1:{server.socket.getsockname()[1]}", "action": "text"}
treadle.train(model="../tiny", data="seeds:8", task="openenv", task_options=options, steps=1, max_tokens=4)
""",
}


def shell(home: Path, command: str, folder: str = ".") -> str:
    """With only the new environment's Python and programs in reach, and no compiler."""
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    variables |= {"PATH": f"{home / 'env/bin'}:{os.defpath}", "CC": "false", "CXX": "false"}
    (home / folder).mkdir(exist_ok=True)
    done = subprocess.run(
        command, shell=True, cwd=home / folder, env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command}\n{done.stderr[-2000:]}")
    return done.stdout


def works(home: Path, name: str, install: str, example: str) -> bool:
    try:
        shell(home, f"pip install {install} && pip check")
        shell(home, example, name)
        logs = [path.read_text().splitlines() for path in (home / name).rglob("metrics.jsonl")]
        if not logs or any(
            json.loads(line).get(key) for log in logs for line in log for key in EXCLUDED
        ):
            raise RuntimeError("no run was made, or episodes were excluded")
    except RuntimeError as error:
        print(f"{name}: FAILED: {error}", flush=True)
        return False
    print(f"{name}: works", flush=True)
    return True


def main(home: Path, names: list[str], torch: str) -> bool:
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    shell(home, f"pip install {torch} && pip wheel --no-deps {ROOT}")
    (wheel,) = home.glob("*.whl")
    tiny.model(vocab_size=258, max_position_embeddings=2048).save_pretrained(home / "tiny")
    tiny.byte_tokenizer().save_pretrained(home / "tiny")
    for name, text in FILES.items():
        (home / name).write_text(text)
    results = []
    for name, source in {
        "git": f"git+file://{ROOT}",
        "wheel": f"--only-binary :all: {wheel}",
    }.items():
        shell(home, "pip uninstall --yes treadle")
        results += [works(home, name, source, FIRST_RUN)] if name in names else []
    shell(home, f"pip install {wheel}")
    (home / "bare.txt").write_text(bare := shell(home, "pip freeze --all --exclude treadle"))
    for name in (name for name in names if name in EXAMPLES):
        results.append(works(home, name, f"--no-compile '{wheel}[{name}]'", EXAMPLES[name]))
        if added := set(shell(home, "pip freeze --all --exclude treadle").splitlines()) - set(
            bare.splitlines()
        ):
            shell(home, f"pip uninstall --yes {' '.join(added)} && pip install -r bare.txt")
    return all(results)


if __name__ == "__main__":
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert EXAMPLES.keys() == extras.keys() - {"dev"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--torch", default="torch==2.13.0", help="what pip installs first")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(NAMES):
        parser.error(f"{name} is not one of {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), arguments.names, arguments.torch))
