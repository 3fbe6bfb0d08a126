"""A base for things that are used both as `with` blocks and as decorators, sync or async."""

import functools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, cast

from asgiref.sync import iscoroutinefunction

Entered = TypeVar("Entered")
Function = TypeVar("Function", bound=Callable[..., Any])


class Block(Generic[Entered]):
    def __enter__(self) -> Entered:
        raise NotImplementedError

    def __exit__(self, *exc_info: object) -> None:
        raise NotImplementedError

    def fresh(self) -> Self:
        """An unused copy: calls of a decorated function may overlap."""
        raise NotImplementedError

    async def __aenter__(self) -> Entered:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__(*exc_info)

    def __call__(self, function: Function) -> Function:
        async def run_async(*args: Any, **kwargs: Any) -> Any:
            async with self.fresh():
                return await function(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.fresh():
                return function(*args, **kwargs)

        return cast(Function, functools.wraps(function)(run_async if iscoroutinefunction(function) else run))
