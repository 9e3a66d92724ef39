"""The kinds of value that settings are made of."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _safe_name(name: str) -> str:
    if not (
        0 < len(name) <= 60
        and name.isascii()
        and name[0].isalnum()
        and all(character.isalnum() or character in "._-" for character in name)
    ):
        raise ValueError(
            "must be 1 to 60 letters, digits, dots, dashes or underscores, starting with a letter or digit"
        )
    return name


def store_address(address: str) -> str:
    if "://" in address and not re.fullmatch(r"s3://[\w.-]+(/[^?@]*)?", address):
        raise ValueError("must be a folder or s3://BUCKET/PREFIX, with no credentials in it")
    return address


OneOrMore = Annotated[list[T], BeforeValidator(_as_list), Field(min_length=1)]
Name = Annotated[str, AfterValidator(_safe_name)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
