"""What the library's failures become in Python."""


class Error(RuntimeError):
    """A call failed. `code` is the status in lower case, such as "invalid"."""

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code


class Interrupted(Error):
    """The members changed during an all-reduce. Go on with the next step."""


class Ended(SystemExit):
    """The job succeeded or shrank without this worker. Uncaught, it is exit status 0."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 0


class Stopped(SystemExit):
    """The job was cancelled, or this worker got SIGTERM. Uncaught, it is exit status 1."""
