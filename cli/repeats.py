"""An option that takes one value and is given several keeps the last. The others are not dropped unsaid."""

from collections import Counter

import click


def note_repeated(name: str, count: int) -> None:
    from .display.progress import note

    note(f"{name} is given {count} times, and only the last is used")


class _Mentioning(click.Command):
    """Parses its arguments once more beforehand, since only click's parser sees how often an option came."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, mentions = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(mentions).items():
            one_value = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            completing = ctx.resilient_parsing  # a shell asks, and wants no remarks
            if one_value and count > 1 and not completing:
                long_name = max(option.opts, key=len)
                note_repeated(long_name, count)
        return super().parse_args(ctx, args)


def mentioning_repeats(command: click.Command) -> click.Command:
    """The same command, or group of commands, with a remark for each option that is repeated."""
    if isinstance(command, click.Group):
        command.commands = {name: mentioning_repeats(x) for name, x in command.commands.items()}
        return command
    return _Mentioning(
        command.name, None, command.callback, command.params, command.help, short_help=command.short_help
    )
