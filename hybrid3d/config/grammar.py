"""OmegaConf parses and evaluates each `${...}` here, and asks us for keys and resolvers.

Its `DictConfig` is not used. That class knows neither verl's aliases nor the schema's defaults,
cannot limit an expansion or tell which variables a value came from, and would run any resolver that
a library has registered in this process, such as `eval`.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from omegaconf.errors import GrammarParseError, InterpolationResolutionError
from omegaconf.grammar_parser import parse
from omegaconf.grammar_visitor import GrammarVisitor, OmegaConfGrammarParser

from hybrid3d.config.limits import MAX_DEPTH, shorten
from hybrid3d.config.overrides import MalformedValue, parse_scalar
from hybrid3d.config.resolvers import NOT_SET, Scope, call_resolver

# The groups are a call up to its default, and a default of plain text and references to keys.
_PLAIN_DEFAULT = re.compile(
    r"(\$\{\s*+oc\.(?:env|select)\s*+:[\w.\s]++,)((?:\$\{[\w.]++\}|[^{}\[\],'\"\\])++)\}"
)
_NEEDS_QUOTES = re.compile(r"[~=#&!;<>^()]|[^\x00-\x7f]")


def evaluate(reference: str, scope: Scope) -> Any:
    """Return the value of one `${...}`.

    OmegaConf's own messages are left out of the errors, since they may quote a secret.
    """
    try:
        return _Visitor(scope).visit(_parse(reference))
    except GrammarParseError:
        raise MalformedValue(
            f"{shorten(reference)} does not name a key or call a resolver in OmegaConf's grammar; "
            "an argument with unusual characters may need quotes"
        ) from None
    except InterpolationResolutionError:
        raise MalformedValue(f"{shorten(reference)} has a name that is not text") from None
    except RecursionError:
        raise MalformedValue(f"${{}} may be nested at most {MAX_DEPTH} deep") from None


@lru_cache(maxsize=1024)
def _parse(reference: str) -> Any:
    """Parse a reference. Unlike in OmegaConf, a default such as `~/data` needs no quotes."""
    try:
        return parse(reference)
    except GrammarParseError:
        return parse(_PLAIN_DEFAULT.sub(_with_quotes, reference))


def _with_quotes(call: re.Match[str]) -> str:
    default = call[2].strip()
    if not _NEEDS_QUOTES.search(default):
        return call[0]
    return f"{call[1]}'{default}'}}"


class _Visitor(GrammarVisitor):
    def __init__(self, scope: Scope) -> None:
        super().__init__(lambda key, _: scope.look_up(key.raw), None, None)
        self._scope = scope

    def visitInterpolationNode(self, ctx: Any) -> Any:
        value = super().visitInterpolationNode(ctx)
        if value is NOT_SET:
            raise MalformedValue(f"{shorten(ctx.getText())} is not set")
        return value

    def visitInterpolationResolver(self, ctx: Any) -> Any:
        """Call a resolver with arguments that are evaluated only if it needs them."""
        name = self.visit(ctx.resolverName())
        return call_resolver(name, self._arguments(ctx.sequence()), self._scope)

    def visitPrimitive(self, ctx: Any) -> Any:
        parse_scalar(ctx.getText())  # It refuses a number with too many digits.
        return super().visitPrimitive(ctx)

    def _arguments(self, sequence: Any) -> list[Callable[[], Any]]:
        if sequence is None:
            return []
        arguments: list[Callable[[], Any]] = [str]  # One that is left out is the empty text.
        for child in sequence.getChildren():
            if isinstance(child, OmegaConfGrammarParser.ElementContext):
                arguments[-1] = partial(self.visit, child)
            else:  # a comma
                arguments.append(str)
        return arguments
