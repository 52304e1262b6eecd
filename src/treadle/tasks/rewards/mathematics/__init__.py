"""The `math` reward: finds a final answer, reads all of it, and compares it with the row's.

Reading all of it is the point. A grader that takes the last digits it sees accepts "3 million" or
"not 3" for 3, and RL learns to use that. `grading` is the entry, and a text goes this way:

    markers     Find the part that is marked as the answer: a box, "####", "the answer is".
    notation    Rewrite it in one notation, with the help of `number_words`.
    formulas    Split it into formulas and the prose between them.
    qualifiers  See whether the prose changes the value, as "more than" does.
    quantities  Read a formula as an exact value, with one of the `units`.
    equality    Compare two quantities.

`reply_answers` takes a reply through these steps, and chooses among its formulas. `row_answers`
takes a row's answer through them, and refuses any doubt. `reading` has what those two share.
"""
