"""Run folders that are written and not trained, so that a test knows every figure in them."""

import json
from contextlib import closing
from pathlib import Path

from treadle.algorithms.classification import Prediction, label_report
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder

HOSTILE = (
    "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1> **bold** \x1b[31m"
)
SPELT = HOSTILE.replace("\x1b", "\\u001b")
TRACEBACK = 'Traceback (most recent call last):\n  File "task.py", line 3, in play\nKeyError: 1'
LONG_REPLY = " ".join(f"word{number}" for number in range(30))
KEEP_ALL = 10**6

# Each held-out row's answer, its reply at step 0, and its reply at step 45.
HELD_OUT = (
    [("cat", "hmm", "cat")] * 17
    + [("cat", "cat", "dog")] * 3
    + [("dog", "cat", "dog")] * 18
    + [("dog", "hmm", HOSTILE)] * 2
    + [("<b>owl</b>", "<b>owl</b>", "<b>owl</b>")] * 10
)


def write_run(name, steps=5, recipe='model = "m"', reward=lambda step: step / 10, root="runs"):
    folder = RunFolder(Path(root, name))
    folder.path.mkdir(parents=True)
    folder.recipe.write_text(f"{recipe}\n[treadle]\nformat = 1\n")
    folder.metrics.path.touch()
    for step in range(1, steps + 1):
        line = {
            "step": step,
            "reward": reward(step),
            "step_seconds": 2,
            "rollouts": 4,
            "completion_tokens": 2.5,
        }
        folder.metrics.append(line)
    return folder


def add_metrics(folder, step, **metrics):
    by_step = {line["step"]: line for line in folder.metrics.read()}
    by_step[step] = by_step.get(step, {"step": step}) | metrics
    folder.metrics.replace([by_step[step] for step in sorted(by_step)])


def add_evaluation(folder, step, rewards, split="eval", **metrics):
    prefix = "validation" if split == "validation_rows" else "eval"
    add_metrics(folder, step, **{f"{prefix}_reward": sum(rewards) / len(rewards)}, **metrics)
    folder.add_scores_by_row(step, split, rewards)


def set_status(folder, state, kept_step=None, **status):
    folder.status.write_text(json.dumps({"state": state, "why": ""} | status))
    if kept_step is not None:
        folder.model.mkdir(exist_ok=True)
        (folder.model / "metrics.json").write_text(json.dumps({"step": kept_step}))


def episode(step, split, row, member, reward, prompt, reply, end_reason="finished", **detail):
    call = {
        "text": f"{reply}<|im_end|>",
        "pieces": [reply, "<|im_end|>"],
        "logprobs": [-0.5, -0.1],
        "versions": [[0, step]],
        "forced": [],
        "trained": False,
        "is_frozen": False,
        "role": "",
        "policy": "",
        "caller": None,
        "end_reason": "finished",
    }
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    detail = {"messages": messages, "calls": [call], "answer": None, "columns": {}} | detail
    return EpisodeRecord(
        step, split, row, member, reward, end_reason, reply, detail, prompt, None, 2
    )


def write_classifier(root, name="animals", keep=KEEP_ALL):
    """A finished run of 50 steps without a stored verdict, which kept step 45.

    Each step has one group of 8, whose rewards fall with the member. Step 20's are errors.
    """
    recipe = 'model = "m"\ndata = "pets/train.csv"\nreward = ["exact"]\nalgorithm = "auto"'
    folder = write_run(name, 50, recipe, lambda step: step / 100, root)
    scored_steps = (0, 45)
    with closing(folder.episodes) as log:
        for step in range(51):
            if step > 0:
                log.add(
                    [_training_episode(step, member) for member in range(8)], keep, scored_steps
                )
            if step in scored_steps:
                records = _held_out_episodes(step)
                log.add(records, keep, scored_steps)
                add_evaluation(folder, step, [own.reward for own in records], eval_seconds=70)
    set_status(folder, "finished", kept_step=45, steps=50)
    folder.warnings.append({"step": 2, "message": "Raise max_tokens.", "kind": "a", "ended_at": 6})
    folder.warnings.append({"step": 20, "message": f"An episode failed:\n{TRACEBACK}"})
    return folder


def _training_episode(step, member):
    head = (step, "train", step % 25, member)
    prompt = f"Question {step}"
    if step == 20:
        return episode(*head, None, prompt, "oops", "error", error=TRACEBACK)
    replies = {(7, 0): "The End", (8, 0): "over two\n  lines", (50, 7): LONG_REPLY}
    if (step, member) == (9, 0):
        prompt = "Send it"
    return episode(*head, 1 - member / 8, prompt, replies.get((step, member), "yes"))


def _held_out_episodes(step):
    records = []
    for row, (answer, first_reply, last_reply) in enumerate(HELD_OUT):
        reply = last_reply if step else first_reply
        reward = float(reply == answer)
        detail = {"answer": answer, "columns": {"source": f"<i>page {row}</i>"}}
        records.append(episode(step, "eval", row, 0, reward, f"Animal {row}", reply, **detail))
    return records


def add_later_evaluation(folder):
    """Store the replies of step 45 as `treadle eval` would."""
    predictions = [Prediction(answer, reply, answer == reply) for answer, _, reply in HELD_OUT]
    rows = [
        {"row": row, "place": f"new.csv, row {row + 1}", "prompt": f"Animal {row}"}
        | prediction._asdict()
        | {"reward": float(prediction.is_right), "end_reason": "finished"}
        for row, prediction in enumerate(predictions)
    ]
    result = {
        "rows": 50,
        "reward": 0.9,
        "intervals": {"reward": [0.786, 0.957]},
        "labels": label_report(predictions),
        "by": {"<u>kind</u>": [{"value": "", "rows": 50, "reward": 0.9, "interval": None}]},
        "comparison": {
            "against": "<b>older</b>",
            "before": {"mean": 0.26, "interval": [0.159, 0.396]},
            "gain": {"mean": 0.64, "interval": [0.45, 0.78]},
            "fixed_rows": 35,
            "broken_rows": 3,
            "fixed": [],
            "broken": [rows[17] | {"reply_before": "cat", "reward_before": 1.0}],
        },
    }
    folder.later_evaluations.add(result, rows, step=45, scored_on="<i>new.csv</i>")


def write_seed(root, name, *, lr, seed, final, steps=30, state="finished"):
    """A control run whose return would rise evenly to `final` at step 30."""
    recipe = f'env = "Pole-v0"\nalgorithm = "ppo"\nlr = {lr}\nseed = {seed}'
    folder = write_run(name, steps, recipe, lambda step: final * step / 30, root)
    add_evaluation(folder, 0, [93.0, 94.0, 95.0])
    if state == "finished":
        add_evaluation(folder, steps, [final - 2.0, final, final + 2.0])
        set_status(folder, state, kept_step=steps, steps=30)
    elif state == "stopped":
        why = "stopped by SIGINT"
        set_status(folder, state, kept_step=steps, steps=30, why=why, saved_step=steps)
    else:
        set_status(folder, state, steps=30)
    return folder
