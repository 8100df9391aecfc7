"""What a format asks of the names of its arrays."""

from ....planner.errors import EinsumError


def require_utf8(file: str, member: str) -> None:
    try:
        member.encode()
    except UnicodeEncodeError:
        raise EinsumError(
            f"{file} can only hold names in UTF-8, and {member!r} is not; choose another"
        ) from None
