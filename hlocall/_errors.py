"""The errors that hlocall raises. Only the base class is public.

An error's arguments are its sentences. Advice that depends on who reads it is a `Hint`:

    raise ShapeError(f"{place} has its axes reversed.", Hint('Pass layout="col".', command="Pass --layout col."))

To add context to an error and keep its hints, pass its arguments on: `ReadError("In the pullback:", *error.args)`.
"""

from typing import NamedTuple

# What Python raises where code is wrong, and not for want of memory or by a signal.
BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, StopIteration, TypeError, ValueError)


class Hint(NamedTuple):
    """Advice for a caller of the library, and for a user of the command line: none, if that user cannot follow it."""

    python: str
    command: str = ""


class Message(Exception):
    """Sentences and hints, which are joined by spaces. One that opens with a line break starts a new line."""

    def __str__(self) -> str:
        return self.text("python")

    def text(self, reader: str) -> str:
        """The message for a reader, which is a field of `Hint`."""
        parts = [getattr(part, reader) if isinstance(part, Hint) else str(part) for part in self.args]
        return "".join(part if part.startswith("\n") else f" {part}" for part in parts if part).removeprefix(" ")


class HloCallWarning(Message, UserWarning):
    """A warning that holds hints."""


class HloCallError(Message):
    """A module cannot be read, called or differentiated.

    The message names the argument by its path, or the op by its line, and says what to do. The names of the subclasses
    show in tracebacks, but are not part of the interface.

    Examples:
        ```python
        import jax.numpy as jnp
        import hlocall

        module = hlocall.load(hlocall.export(lambda x: x + 1, jnp.ones(2)))
        try:
            module(jnp.ones(3))
        except hlocall.HloCallError as error:
            print(error)  # args[0] is f32[3], but parameter 0 (x) of @main is f32[2].
        ```
    """


class ReadError(HloCallError):
    """The source is not a whole, valid module."""


class UnsupportedError(HloCallError):
    """The module is valid, but holds something that has no rule or no derivative."""


class ShapeError(HloCallError):
    """Shapes or element types do not agree."""


class BindingError(HloCallError):
    """The arguments cannot be matched with the module's parameters."""


class LimitError(HloCallError):
    """The module is past one of the limits in `_limits`."""


class InternalError(HloCallError):
    """A bug in hlocall."""

    @classmethod
    def during(cls, work: object, error: BaseException) -> "InternalError":
        return cls(
            f"Internal error in hlocall, in {work}: {type(error).__name__}: {error}\n"
            "This is a bug in hlocall, and not a fault of the module. Please report it."
        )
