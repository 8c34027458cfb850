"""Quantization formats."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from . import _native


class Scheme:
    """A quantization format.

    `source` is the name of a built-in one, the text of a declaration, or the path of a `.rs` file.
    `name` picks one of several that a text or a file declares. `settings` are those of a tensor
    scheme, so `Scheme("gptq", group=64)` is `Scheme("gptq:group=64")`.

    A wrong declaration raises `ValueError`, with the messages of `#[derive(Scheme)]`.
    """

    def __init__(
        self,
        source: SchemeLike,
        name: str | None = None,
        /,
        **settings: str | float,
    ) -> None:
        given = {key: str(value).lower() for key, value in settings.items()}
        self._inner: _native.Scheme
        if isinstance(source, Scheme) and name is None and not settings:
            self._inner = source._inner
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"a scheme is a name, a text or a path, not a {type(source).__name__}")
        elif not isinstance(source, str) or source.endswith(".rs"):
            self._inner = _native.Scheme.from_file(source, name, given)
        elif "#" in source or "{" in source:
            self._inner = _native.Scheme.from_text(source, name, given)
        elif name is None:
            self._inner = _native.Scheme.built_in(source, given)
        else:
            raise TypeError("a second argument picks a scheme of a text or a file")

    @property
    def name(self) -> str:
        """Such as `q4_k`, or the name of the declared struct."""
        return self._inner.name

    @property
    def declaration(self) -> str | None:
        """Its text, with included tables spelt out. A built-in scheme has none."""
        return self._inner.declaration

    @property
    def block(self) -> int:
        """What the length of a row must be a multiple of. For a tensor scheme it is 1."""
        return self._inner.granule

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in self._inner.settings.items())
        return f"Scheme({self.name!r}{settings})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and to_json(self) == to_json(other)

    def __hash__(self) -> int:
        return hash(to_json(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (to_json(self),)


SchemeLike = Scheme | str | os.PathLike[str]


def formats() -> list[str]:
    """The names of the built-in schemes."""
    return _native.built_in_names()


def wrap(inner: _native.Scheme) -> Scheme:
    scheme = object.__new__(Scheme)
    scheme._inner = inner
    return scheme


def to_json(scheme: Scheme) -> str:
    settings = scheme._inner.settings
    return json.dumps(
        {"name": scheme.name, "declaration": scheme.declaration, "settings": settings}
    )


@functools.lru_cache(maxsize=64)
def from_json(text: str) -> Scheme:
    """The text may be anybody's, so it is never taken for a path."""
    match json.loads(text):
        case {"declaration": str(declaration), "settings": dict(settings)}:
            return wrap(_native.Scheme.from_text(declaration, None, settings))
        case {"name": str(name), "settings": dict(settings)}:
            return wrap(_native.Scheme.built_in(name, settings))
    raise ValueError(f"{text[:80]!r} describes no scheme")
