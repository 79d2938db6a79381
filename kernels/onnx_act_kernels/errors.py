"""The errors that users can act on. Each carries the exit status of the command line."""


class OnnxActError(Exception):
    exit_status = 2


class InputError(OnnxActError, ValueError):
    """A value, shape, file or option cannot be used."""


class InputTypeError(InputError, TypeError):
    """An argument or array has the wrong type."""


class MismatchError(OnnxActError, AssertionError):
    """The numbers disagree."""

    exit_status = 1


class MissingToolError(OnnxActError, RuntimeError):
    """A tool or device is missing, or does not work."""

    exit_status = 3
