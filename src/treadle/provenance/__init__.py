"""What a run depends on, so that a resume can tell what has changed.

Scores can be compared only while the reward, the task and the held-out rows stay the same. So a run
stores *fingerprints*, which are short hashes of its code and its files, beside its recipe.

- `run_folder` chooses a run's folder, and writes the recipe and the fingerprints into it.
- `fingerprints` hashes the user's code.
- `named_files` finds the files that this code depends on, with the help of `file_uses`.
- `resuming` refuses a resume that cannot work, and `changes` names what else is different.
"""
