"""Errors that the command line reports without a traceback."""


class UserError(Exception):
    """An invalid flag or input file. The message names the flag or file, and the fix."""


class StalledThreadError(UserError):
    """A background thread is blocked, so a normal exit would wait for it indefinitely."""


class UnknownFamilyError(UserError):
    """No model family is registered for a checkpoint's `model_type`."""


class UnreadableFileError(UserError):
    """A model file is corrupt or has an unexpected format."""


class MissingKeyError(UserError):
    """A record or a file header lacks a requested field."""
