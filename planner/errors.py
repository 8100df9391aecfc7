"""The exceptions with which a job fails."""


class EinsumError(ValueError):
    """The input is invalid. The message is one line with the cause and, where there is one, the fix."""


class PastRange(EinsumError):
    """A number is well formed, but would overflow a float or underflow to 0."""


class OutOfRange(EinsumError, IndexError):
    """A computed subscript of a program is negative, or past the end of its axis."""


class NotConverged(ArithmeticError):
    """A program's stop condition is still false after the last iteration, or a side of it is NaN."""


class DoesNotFit(OverflowError):
    """An integer result is outside its dtype's range, and the user has not asked for it to wrap."""


class DeviceError(RuntimeError):
    """The device, its driver, the compiler or the cluster failed."""
