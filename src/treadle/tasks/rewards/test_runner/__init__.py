"""The program that the `tests` reward runs in a sandbox, to see whether a solution passes.

A sandbox keeps a solution away from the machine, but not from its own tests. If the two shared a
process, a solution could exit with status 0, patch `unittest` or read the expected values, and RL
is good at finding such tricks. So they run in two processes:

    reward --request--> tests' process <--calls, as JSON--> solution's process
           <--verdict--

The tests' process runs none of the solution's code. It alone gets the tests, and the secret that
marks the line with the verdict. Yet tests must work as they are written, as if there were one
process. Most of this package serves that illusion. Read it in this order:

    protocol          The request and the verdict.
    __main__          Forks the two processes, sets the time limit and prints the verdict.
    tests_process     Runs the tests, and limits what the solution may do with their objects.
    solution_process  Loads the solution, and passes on what it prints.
    pytest_plugin     Runs the tests that need pytest, without writing them to a file.
    rpc               Calls in both directions, since a solution may call a test's function.
    event_loops       Runs a coroutine that the other process awaits.
    codec             Turns arguments and results into JSON, in one of four ways:
      values            A number, a tuple or a date is copied.
      containers        A list, a dict or an array is copied, and later changes are repeated.
      pickling          A value of a library that the tests import is pickled.
      proxies           Anything else stays where it is, and a proxy forwards each use of it.
    allowlist         The classes, modules and constants that a message may name.
    comparisons       Catches an object that claims to equal everything.
    global_state      Repeats the tests' patches, seeds, working folder and environment variables.

The illusion has limits: a class in the tests cannot inherit from one of the solution's, and a
call blocks its caller until it ends, so coroutines that cross do not run concurrently.

The sandbox cannot import Treadle. It gets a copy of this folder, so the imports here are relative.
"""
