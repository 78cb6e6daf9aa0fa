"""Giving a user's function those of a row's columns that it names as parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from upswing.base.errors import ConfigError, DataError
from upswing.base.tables import column_key


def keywords_for(function: Callable[..., Any], offered: Sequence[str], taken: Sequence[str] = ()) -> dict[str, str]:
    """Which of the `offered` names each parameter takes. `right_answer` takes "Right answer", and `**kwargs` all."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = [name for name in offered if isinstance(name, str) and name not in taken]
    by_key = {column_key(name): name for name in names}
    alike = {name: by_key[column_key(name)] for name in parameters if name not in taken and column_key(name) in by_key}
    variadic = [name for name, each in parameters.items() if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    exact = {name: name for name in names if takes_any or name in parameters}
    return {name: column for name, column in alike.items() if name not in variadic} | exact


def require_callable(function: Callable[..., Any], positional: int, keywords: Mapping[str, str], advice: str) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * positional, **keywords)
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise ConfigError(f"{name}{signature} cannot be called: {error}. {advice}") from None


def arguments_for(
    function: Callable[..., Any], keywords: Mapping[str, str], values: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """The `values` that `keywords_for` chose. The row `where` may lack those that the function can do without."""
    parameters = inspect.signature(function).parameters if set(keywords.values()) - values.keys() else {}
    for parameter, name in keywords.items():
        if name not in values and parameter in parameters and parameters[parameter].default is inspect.Parameter.empty:
            raise DataError(f"{where} has no {name!r}, which {getattr(function, '__name__', 'the reward')} needs.")
    return {parameter: values[name] for parameter, name in keywords.items() if name in values}
