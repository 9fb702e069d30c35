"""The errors that opslib raises. Each message says what happened and what to do."""


class OpsError(Exception):
    """The run failed."""

    exit_code = 1


class UsageError(OpsError):
    """A parameter, a setting or an input file is invalid."""

    exit_code = 2


class ReadError(OpsError):
    """A read is incomplete, so no conclusion may be drawn from it."""


class ThrottledError(ReadError):
    """A server still returns HTTP 429 after the maximum number of retries."""


class LimitError(ReadError):
    """A response exceeds one of the limits in `opslib.common.limits`."""


class StoreError(OpsError):
    """The mirror is unreachable, or rejected a request."""


class StepOrderError(OpsError):
    """A job's steps were called in the wrong order, or one was skipped."""


class NotCleanError(OpsError):
    """The run finished, but found drift or has unresolved rows."""

    exit_code = 3
