"""Picks the settings that a table needs and that the user has left out.

    names         What the name of a column says about it.
    columns       What a column's cells say about it.
    table         Which columns hold the prompt and the answer.
    answers       What kind of answers the rows have, and the reward that suits them.
    instructions  Whether the rows are bare inputs, and what to tell the model then.
    draft         The given settings, with what has been picked so far.
    column_picks  The settings that name the prompt's and the answer's columns.
    answer_picks  The reward, the labels and the instruction.
    picks         The entry: from rows and the given settings to the other settings.

Each is a function of the rows alone. Where the rows leave a real choice, a `UserError` names the
candidates and the flag that decides.
"""
