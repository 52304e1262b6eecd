"""A child process that steps environments: `python -m treadle.control.envs DESCRIPTOR`."""

from treadle.control.envs.guard import as_env_error
from treadle.tasks.processes.child import connect_to_parent


def main() -> None:
    """Make the environments, and call their methods as the parent asks, until it asks to close."""
    connection = connect_to_parent()
    try:
        make_envs = connection.recv()
        envs = make_envs()
        method = ""
        while method != "close":
            method, arguments = connection.recv()
            result = getattr(envs, method)(*arguments)
            # The tuple tells a result of None from the None that stands for this process's end.
            connection.send((result,))
    except EOFError:
        # The trainer has gone.
        return
    except (Exception, SystemExit) as error:
        connection.send(as_env_error(error))


main()
