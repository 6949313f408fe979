"""How a command's arguments are parsed, and how its help ends."""

import textwrap
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from moeq.commands.values import VALUES
from moeq.errors import InvalidArgument

UsageError: Any = typer.BadParameter.__base__
"""The class of all the parser's errors, which lies in click or in typer's own copy of it."""


class Command(TyperCommand):
    """A command whose parser's errors are moeq's own, and which takes no second value in place of a flag's first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for flag, times in Counter(given).items():
                takes_one_value = isinstance(flag, TyperOption) and not (flag.is_flag or flag.multiple)
                if takes_one_value and times > 1 and not ctx.resilient_parsing:
                    raise InvalidArgument(f"{flag.opts[0]} is given {times} times, and takes one value. Give it once.")
            return super().parse_args(ctx, args)
        except UsageError as error:
            raise InvalidArgument(f"{error.format_message().rstrip('.')}. See `{ctx.command_path} --help`.") from None

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """List the values that the command's flags take, and then its examples, which the epilog holds one a line.

        The parser's own wrapping would break a name at a hyphen, and join the examples.
        """
        metavars = [metavar for metavar in dict.fromkeys(one.metavar for one in self.params) if metavar in VALUES]
        if metavars:
            formatter.write("\nValues:\n")
        for metavar in metavars:
            label = f"  {metavar:<8}"
            line = label + ", ".join(VALUES[metavar]())
            formatter.write(
                textwrap.fill(line, formatter.width, subsequent_indent=" " * len(label), break_on_hyphens=False)
            )
            formatter.write("\n")
        formatter.write(f"\nExamples:\n{textwrap.indent(self.epilog or '', '  ')}\n")
