"""The errors that hf_quzo raises on purpose."""


class QuZOError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class DivergenceError(QuZOError, RuntimeError):
    """Training keeps making the loss worse, or keeps making it non-finite."""
