"""Answers whether a run has made its model better, and says what to do next."""

from typing import Any

from treadle.algorithms.estimates import Estimate
from treadle.dashboard.commands import NextStep, has_traceback, shell_word, traceback_advice
from treadle.dashboard.evaluations import evaluation_list
from treadle.dashboard.runs import DAMAGE, StoredRun, number_in
from treadle.dashboard.scores import (
    TRAINING_ROWS,
    VALIDATION_ROWS,
    Scores,
    held_out_scores,
    kept_step,
    stored_score,
)
from treadle.runtime.metrics.stopping import AT_LIMIT, WHY_CONTROL_STOPPED, StopReason
from treadle.runtime.security.redaction import redact

# The kinds of a stored verdict, and those that are worked out from logs, with their headings.
HEADINGS = {
    "improved": "Better",
    "below_threshold": "Better, but not solved",
    "over_limit": "Over the cost limit",
    "no_gain": "No clear gain",
    "worse": "Worse",
    "collapsed": "Collapsed to one answer",
    "unclear": "Unclear",
    "no_better_than_guessing": "No better than guessing",
    "already_solved": "Nothing to learn",
    "estimated_better": "Better, by an estimate",
    "estimated_worse": "Worse, by an estimate",
    "cannot_tell": "The log cannot tell",
    "unknown": "Not known",
}
MESSAGES_FROM_LOGS = {
    "improved": "The score has risen by more than noise.",
    "no_gain": "The change in the score is within noise.",
    "worse": "The score has fallen by more than noise.",
    "unclear": "Too few of the single scores are stored to tell this change from noise.",
}
WHY_FINISHED = {
    StopReason.SOLVED: "It stopped by itself, because next to every row gets full marks.",
    StopReason.NO_RISE: "It stopped by itself, because the score no longer rose.",
    StopReason.GOT_WORSE: "It stopped by itself, because the validation score had fallen.",
    AT_LIMIT: "It reached its limit on steps while the score may still have been rising.",
}
CAVEATS = {
    TRAINING_ROWS: "The run trains on these rows, so they do not show how it does on new ones.",
    VALIDATION_ROWS: (
        "Validation rows choose the model, so its score on them may be a little too high. "
        "The test rows are scored again when the run finishes."
    ),
}
ROWS_CHOSE_MODEL = "These rows also chose the model, so its score may be a little too high."
NO_CHECK_FOR_GUESSING = "This has not been compared with always giving the commonest answer."


def outcome(run: StoredRun) -> dict[str, Any]:
    """Return the run's verdict with its scores, the step that was kept, and what to do next."""
    summary = run.summary()
    verdict = run.json_object(run.folder.verdict_file)
    scores = held_out_scores(run)
    kept = kept_step(run)
    kind = verdict_kind(verdict, scores)
    evaluation = _newest_evaluation(run, kept)

    next_steps = _steps_to_go_on(run, summary, verdict, kind)
    if kept is not None and summary["state"] != "running":
        folder = shell_word(run.folder.path)
        is_finished = summary["state"] == "finished"
        if is_finished and kind in ("improved", "below_threshold"):
            next_steps.extend(_steps_to_use(summary, folder))
        elif not evaluation and (not is_finished or kind in ("unknown", "unclear")):
            next_steps.append(_scoring_step(summary, folder, has_scores=scores is not None))
    return {
        "kind": kind,
        "heading": heading(kind, summary["state"]),
        "message": redact(str(verdict.get("message") or _message(kind, scores))),
        "scores": scores.to_json() if scores else None,
        "baseline": _baseline(verdict),
        "evaluation": evaluation,
        "notes": _notes(summary, verdict, scores, kept),
        "next_steps": [step._asdict() for step in next_steps],
    }


def verdict_kind(verdict: dict[str, Any], scores: Scores | None) -> str:
    """Return the kind of a stored verdict, or else what the interval of the gain shows."""
    if str(verdict.get("kind")) in HEADINGS:
        return verdict["kind"]
    if scores is None or scores.gain is None:
        return "unknown"
    gain = Estimate(scores.gain.mean, scores.gain.interval)
    if gain.interval is None:
        return "unclear"
    if gain.is_clearly_positive:
        return "improved"
    if gain.is_clearly_negative:
        return "worse"
    return "no_gain"


def heading(kind: str, state: str) -> str:
    """Return the verdict in a few words, which are provisional while the run goes on."""
    if state != "running":
        return HEADINGS[kind]
    if kind == "unknown":
        return "Not known yet"
    return f"{HEADINGS[kind]} so far"


def _message(kind: str, scores: Scores | None) -> str:
    if scores is None:
        return "The run has no held-out score. A training score alone does not show a gain."
    if scores.after is None:
        return f"The run itself has scored only step {scores.before.step:,}."
    return MESSAGES_FROM_LOGS.get(kind, "")


def _baseline(verdict: dict[str, Any]) -> dict[str, Any] | None:
    """Return the score of always giving the commonest answer, if the verdict has it."""
    try:
        score = stored_score(verdict["baseline"], step=0)
        answers = [redact(str(answer)) for answer in verdict["baseline"]["answers"]]
    except DAMAGE:
        return None
    return {"mean": score.mean, "interval": score.interval, "answers": answers}


def _newest_evaluation(run: StoredRun, kept: int | None) -> dict[str, Any] | None:
    """Return the latest held-out score that `treadle eval` has given the model that was kept."""
    for entry in evaluation_list(run)["evaluations"]:
        if kept is not None and entry["step"] == kept and not entry["are_training_rows"]:
            return entry
    return None


def _notes(
    summary: dict[str, Any], verdict: dict[str, Any], scores: Scores | None, kept: int | None
) -> list[str]:
    notes = [_kept_note(summary, scores, kept), _why_finished(verdict)]
    if summary["state"] == "finished":
        notes.append(summary["why"])
    if scores:
        notes.append(CAVEATS.get(scores.scored_on, ""))
    if verdict.get("rows_chose_model"):
        notes.append(ROWS_CHOSE_MODEL)
    if summary["kind"] == "language" and not verdict and verdict_kind({}, scores) == "improved":
        notes.append(NO_CHECK_FOR_GUESSING)
    return [note for note in notes if note]


def _why_finished(verdict: dict[str, Any]) -> str:
    if "standing" in verdict:
        return WHY_CONTROL_STOPPED.get(str(verdict.get("stopped")), "")
    assumed = number_in(verdict, "assumed_full_marks")
    if verdict.get("stopped") == StopReason.SOLVED and assumed is not None:
        return (
            f"It stopped by itself, because next to every row gets a reward of {assumed:g}, "
            "which it took for full marks."
        )
    return WHY_FINISHED.get(str(verdict.get("stopped")), "")


def _kept_note(summary: dict[str, Any], scores: Scores | None, kept: int | None) -> str:
    """Say which step `model/` holds, and how that differs from the last and the scored one."""
    if kept is None:
        return "No model has been written yet."
    if kept == 0 and summary["step"] > 0:
        return "The model that was kept is the one that the run started with."
    note = f"The model that was kept is from step {kept:,}"
    if kept == summary["step"]:
        note += ", the last."
    else:
        note += f", of {summary['step']:,} that were trained."
    if scores and scores.after and kept != scores.after.step:
        note += " These scores are not of that step."
    return note


def _steps_to_go_on(
    run: StoredRun, summary: dict[str, Any], verdict: dict[str, Any], kind: str
) -> list[NextStep]:
    """Return what to do about a run that has ended early, or has achieved too little."""
    state = summary["state"]
    steps = []
    if state == "failed" and has_traceback(summary["why"]):
        steps.append(traceback_advice(run))
    if state in ("stopped", "silent", "failed"):
        steps.append(_resume_step(run, summary))
    if verdict.get("remedy"):
        steps.append(NextStep(redact(str(verdict["remedy"]))))
    if state != "finished":
        return steps

    may_need_longer = verdict.get("stopped") == AT_LIMIT or (kind == "no_gain" and not verdict)
    # The later stages have been trained from this one's model, so it cannot go on by itself.
    if may_need_longer and not run.folder.is_earlier_stage:
        command = f"treadle resume {shell_word(run.folder.path)} --steps {2 * int(summary['step'])}"
        steps.append(NextStep("Train for longer.", command))
    if kind == "worse" and not verdict:
        steps.append(NextStep("Read the worst episodes, and train again with a lower --lr."))
    return steps


def _resume_step(run: StoredRun, summary: dict[str, Any]) -> NextStep:
    folder = run.folder.path
    if run.folder.is_earlier_stage:
        # A stage goes on as a part of its whole run.
        folder = folder.parent.parent

    saved_step = summary["saved_step"]
    action = "go on from its last checkpoint"
    if saved_step == 0:
        action = "start again, since it has no checkpoint"
    elif saved_step is not None:
        action = f"go on from step {saved_step:,}"
    text = f"Let the run {action}."
    if summary["state"] == "failed":
        text = f"Mend the cause above, and let the run {action}."
    return NextStep(text, f"treadle resume {shell_word(folder)}")


def _scoring_step(summary: dict[str, Any], folder: str, *, has_scores: bool) -> NextStep:
    if has_scores:
        return NextStep("Score the model that was kept.", f"treadle eval {folder}")
    if summary["kind"] == "language":
        return NextStep(
            "Score it on rows that are new to it.", f"treadle eval {folder} --data FILE"
        )
    if summary["subject"] == "logs":
        return NextStep("Score it in an environment.", f"treadle eval {folder} --env NAME")
    return NextStep("Score the model that was kept.", f"treadle eval {folder}")


def _steps_to_use(summary: dict[str, Any], folder: str) -> list[NextStep]:
    if summary["kind"] == "control":
        return [
            NextStep("Watch it play.", f"treadle eval {folder} --video"),
            NextStep("Export it as ONNX.", f"treadle export {folder}"),
        ]
    return [
        NextStep("Try it on other rows.", f"treadle eval {folder} --data FILE"),
        NextStep("Have it answer a file.", f"treadle predict {folder} --data FILE --out FILE"),
        NextStep("Serve it.", f"treadle serve {folder}"),
    ]
