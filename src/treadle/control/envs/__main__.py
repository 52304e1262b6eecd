"""A child process that steps environments: `python -m treadle.control.envs DESCRIPTOR`."""

from treadle.control.envs.guard import explained
from treadle.tasks.processes.child import connect_to_parent


def main() -> None:
    connection, method = connect_to_parent(), ""
    try:
        envs = connection.recv()()
        while method != "close":
            method, arguments = connection.recv()
            connection.send((getattr(envs, method)(*arguments),))
    except EOFError:
        pass  # the trainer has gone
    except (Exception, SystemExit) as error:
        connection.send(explained(error))


main()
