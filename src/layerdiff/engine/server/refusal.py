"""Reads a request's body, or says all that is wrong with it."""

from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect

LARGEST_BODY = 1 << 20


class Body(BaseModel):
    """A field's description is its constraint."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


BodyT = TypeVar("BodyT", bound=Body)


@dataclass(frozen=True)
class Problem:
    field: str
    constraint: str
    message: str


class Refusal(Exception):
    """Each API words it in its own way."""

    def __init__(self, status: int, *problems: Problem) -> None:
        self.status, self.problems = status, problems


async def read_body(request: Request, kind: type[BodyT]) -> BodyT:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > LARGEST_BODY:
                limit = f"at most {LARGEST_BODY:,} bytes"
                raise Refusal(413, Problem("body", limit, f"The body is too large. Send {limit}."))
        return kind.model_validate_json(data)
    except ClientDisconnect:
        raise Refusal(400, Problem("body", "complete", "The body was cut short.")) from None
    except ValidationError as error:
        problems: dict[str, Problem] = {}
        for each in error.errors():
            name = str(each["loc"][0]) if each["loc"] else "body"
            constraint = str(kind.model_fields[name].description) if each["loc"] else "a JSON object"
            problems.setdefault(name, Problem(name, constraint, f"{name} must be {constraint} ({each['msg']})."))
        raise Refusal(400, *problems.values()) from None
