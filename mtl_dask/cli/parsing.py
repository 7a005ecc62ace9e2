"""A command that refuses a flag given twice, of which Typer would keep the last."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter[Any](given).items():
            if count > 1 and not (parameter.multiple or parameter.is_flag):
                ctx.fail(f"{parameter.opts[0]} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)
