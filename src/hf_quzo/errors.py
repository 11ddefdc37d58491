"""The errors that hf_quzo raises on purpose."""


class QuZOError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class DivergenceError(QuZOError, RuntimeError):
    """Training keeps making the loss worse, or keeps making it non-finite."""


class UntrainedHeadError(Exception):
    """A model would get a random head. It is no ValueError, on which a pipeline would go on with another class."""


def check_format_version(found: object, newest: int, what: str) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise QuZOError(
            f"{what} has format version {found}, and this release of hf_quzo reads up to version {newest}. "
            "Upgrade hf_quzo."
        )
