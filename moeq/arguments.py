"""The check of a public function's arguments against its annotations, so that any wrong one is a MoeqError."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from moeq.errors import InvalidArgument, suggestion

P = ParamSpec("P")
R = TypeVar("R")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function refuse arguments that do not fit its signature, and convert those that do, such as numpy's."""
    signature, called = inspect.signature(function), f"moeq.{function.__name__}"

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() - signature.parameters.keys():
            raise InvalidArgument(f"{called} has no keyword {name!r}. {suggestion(name, signature.parameters)}")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgument(f"{called}: {error}. See help({called}).") from None
        for name, value in bound.arguments.items():
            if value is not signature.parameters[name].default:
                bound.arguments[name] = _converted(called, signature.parameters[name], value)
        return function(*bound.args, **bound.kwargs)

    return call


def _converted(called: str, parameter: inspect.Parameter, value: Any) -> Any:
    from pydantic import ValidationError

    if parameter.kind == parameter.VAR_POSITIONAL:
        return tuple(_converted(called, parameter.replace(kind=parameter.POSITIONAL_ONLY), one) for one in value)
    try:
        return _validator(parameter.annotation)(value)
    except ValidationError:
        expected = inspect.formatannotation(parameter.annotation).replace("collections.abc.", "")
        raise InvalidArgument(f"{called}: {parameter.name} is {value!r:.60}, but must be {expected}.") from None


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation).validate_python
