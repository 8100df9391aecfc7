"""A program's text as Python's syntax tree, with each node's place. The text is never executed."""

import ast
import keyword
import re
import warnings

from ..errors import EinsumError
from ..text import shorten
from .syntax import SourceLocation

# Round bounds, so that a wrong file is refused at once. The last two keep within Python's own recursion.
MAX_LENGTH = 200_000  # characters
MAX_NESTING = 40  # brackets, functions, powers, signs and loops within each other
MAX_IN_A_ROW = 500  # terms of one sum, or factors of one product
TOO_DEEP = (
    f"this is too long or too deeply nested: the limits are {MAX_NESTING} levels, and {MAX_IN_A_ROW} terms "
    "or factors in a row; split it into statements"
)

_LOOP_HEADER = re.compile(r"(for\b[^#]*:)\s*(#.*)?")
_KEYWORD = "|".join(keyword.kwlist)
# Python's own message names none of these mistakes. Each pattern's last group is where the error points.
_MISTAKES = (
    (
        re.compile(rf"(?:[\[,(+*-]\s*|\b(?:index|size)\(\s*)({_KEYWORD})(?=\s*[\],)+*-])"),
        "{0} is a keyword of Python, and so no index; rename it, as in {0}_",
    ),
    (
        re.compile(rf"\w\.({_KEYWORD})\b"),
        "{0} is a keyword of Python, and so no part of a name; write {0}_, and bind that name to FILE:MEMBER",
    ),
    (
        re.compile(rf"(?<!\w)({_KEYWORD})(?=\[|\s*[-+]?=(?!=))"),
        "{0} is a keyword of Python, and so no name; rename it, as in {0}_, and give an input as {0}_=FILE",
    ),
    (
        re.compile(r"\b([^\W\d]\w*)\.(\d+)\b"),
        "a number in a dotted name goes in brackets; write {0}[{1}] for {0}.{1}",
    ),
    (
        re.compile(r"^(if|elif|else|while)\b"),
        "there is no {0}; use where(condition, a, b), or --until for a loop",
    ),
)


class ProgramText:
    """The statements of a text, in which only the body of a `for` is told by its indentation.

    So a program may be indented as a whole, or unevenly. Python parses the lines with none, and with `pass`
    after each loop's header. The loops then take their statements.
    """

    def __init__(self, text: str, source: str) -> None:
        if len(text) > MAX_LENGTH:
            raise EinsumError(
                f"{source or 'the program'} is longer than the limit of {MAX_LENGTH:,} characters"
            )
        self._source = source
        self._typed = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self._lines = [line.lstrip() for line in self._typed]
        self._encoded = [line.encode(errors="replace") for line in self._lines]
        self.body = self._nested(self._parse())

    def _parse(self) -> list[ast.stmt]:
        for number, line in enumerate(self._lines, 1):
            if "\0" in line:
                raise self._at(number, line.index("\0")).error("this is not UTF-8 text; save it as UTF-8")
        lines = [f"{x[1]} pass" if (x := _LOOP_HEADER.fullmatch(line)) else line for line in self._lines]
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            raise self._syntax_error(error) from None
        except (RecursionError, MemoryError):
            longest = max(range(len(self._lines)), key=lambda i: len(self._lines[i]))
            raise self._at(longest + 1, 0).error(TOO_DEEP) from None
        except UnicodeError:
            raise EinsumError(f"{self._source or 'the program'} is not UTF-8 text") from None

    def _syntax_error(self, error: SyntaxError) -> EinsumError:
        number = min(error.lineno or 1, len(self._lines))
        message = TOO_DEEP if "too many nested" in error.msg else error.msg.partition(". ")[0]
        blamed = (
            number - 1
            if isinstance(error, IndentationError) and f"line {number - 1}" in error.msg
            else number
        )
        code = self._lines[blamed - 1].partition("#")[0]
        for pattern, advice in _MISTAKES:
            if found := pattern.search(code):
                return self._at(blamed, found.start(1)).error(advice.format(*found.groups()))
        if "->" in code:
            message += "; an equation with -> is for `einsum run`, and a statement is y[i] = A[i,k] * x[k]"
        return self._at(number, (error.offset or 1) - 1).error(message)

    def _nested(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Move the statements that are indented under each loop's header into its body."""
        outermost: list[ast.stmt] = []
        open_loops: list[tuple[int, ast.For]] = []  # each with its header's indentation
        headers, indent = [], 0
        for statement in statements:
            if not statement.col_offset:  # one after a semicolon belongs with the one before it
                line = self._typed[statement.lineno - 1].expandtabs()
                indent = len(line) - len(line.lstrip())
            while open_loops and indent <= open_loops[-1][0]:
                open_loops.pop()
            (open_loops[-1][1].body if open_loops else outermost).append(statement)
            if isinstance(statement, ast.For) and _LOOP_HEADER.fullmatch(self._lines[statement.lineno - 1]):
                statement.body = []
                headers.append(statement)
                open_loops.append((indent, statement))
                if len(open_loops) > MAX_NESTING:
                    raise self.place(statement).error(TOO_DEEP)
        for header in (x for x in headers if not x.body):
            raise self.place(header).error("this loop has no statements; indent them further than its `for`")
        return outermost

    def _at(self, line: int, characters: int) -> SourceLocation:
        indent = len(self._typed[line - 1]) - len(self._lines[line - 1])
        return SourceLocation(self._source, line, indent + characters + 1)

    def place(self, node: ast.expr | ast.stmt) -> SourceLocation:
        """Return a node's line and column. Python counts columns in bytes, and messages in characters."""
        line = self._lines[node.lineno - 1]
        if line.isascii():
            return self._at(node.lineno, node.col_offset)
        return self._at(node.lineno, len(self._encoded[node.lineno - 1][: node.col_offset].decode()))

    def typed_as(self, node: ast.expr | ast.stmt) -> str:
        """Return the first line of a node's source text."""
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        return self._encoded[node.lineno - 1][node.col_offset : end].decode()

    def attribute_of(self, node: ast.Attribute) -> str:
        """Return the name after a node's last dot, as typed."""
        line = self._encoded[(node.end_lineno or node.lineno) - 1][: node.end_col_offset].decode()
        return line.rpartition(".")[2].strip()

    def error(self, node: ast.expr | ast.stmt, problem: str) -> EinsumError:
        return self.place(node).error(f"{shorten(self.typed_as(node))!r} {problem}")
