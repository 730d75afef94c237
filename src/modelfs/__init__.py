"""Hugging Face models at plain paths.

The names here load on first use: every command and every builder imports this package.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from modelfs import errors
    from modelfs.api import engine, path, pin, prefetch
    from modelfs.errors import ModelfsError
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        errors = import_module("modelfs.errors")
        own = {"errors": errors, "ModelfsError": errors.ModelfsError}
        return own.get(name) or getattr(import_module("modelfs.api"), name)


__all__ = ["ModelfsError", "engine", "errors", "path", "pin", "prefetch"]


def __dir__() -> list[str]:
    return __all__
