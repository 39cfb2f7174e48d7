"""The errors that Planish raises on purpose."""


class PlanishError(Exception):
    """Something about a model, an input, an option or this machine stops the work.

    The message names the cause; `hint`, when there is one, names the way out.
    """

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message if hint is None else f"{message}\n  hint: {hint}")
        self.message = message
        self.hint = hint


class InvalidIR(PlanishError):
    """A type rule or a verifier refused its input.

    A front end reports it as a fault of the model. Anywhere else it is a fault of the compiler.
    """
