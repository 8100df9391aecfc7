"""An option that takes one value and is given several keeps the last. The others are not dropped unsaid."""

from collections import Counter

import click


def note_repeated(name: str, count: int) -> None:
    from .display.progress import note

    note(f"{name} is given {count} times, and only the last is used")


class _Mentioning(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, mentions = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(mentions).items():
            one_value = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if one_value and count > 1 and not ctx.resilient_parsing:
                note_repeated(max(option.opts, key=len), count)
        return super().parse_args(ctx, args)


def mentioning_repeats(command: click.Command) -> click.Command:
    """The same command, or group of commands."""
    if isinstance(command, click.Group):
        command.commands = {name: mentioning_repeats(x) for name, x in command.commands.items()}
        return command
    return _Mentioning(
        command.name, None, command.callback, command.params, command.help, short_help=command.short_help
    )
