"""Text to a lark tree: line ends, the limits on a source, and syntax errors."""

import bisect
import itertools
import re
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import resources

from lark import Lark, Token, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from ...dialects.core.diagnostics import CompileError, Position
from ...dialects.core.literals import Node, TokenError, literal_grammar

MAX_BYTES = 4 << 20
MAX_OPS = 10_000
MAX_NESTING = 64

_DESCRIPTIONS = {
    "_END": "the end of the line",
    "OP": "an op",
    "VALUE": "a %value",
    "SYMBOL": "an @name",
    "KEY": "an attribute name",
    "WORD": "a type",
    "TENSOR": "a type",
    "NAME": "a dimension",
    "CEILDIV": "a dimension",
    "INT": "an integer",
    "NEGATIVE": "a number",
    "HEX": "a number",
    "FLOAT": "a number",
    "STRING": "a string",
    "RECORD": "a #typed.attribute",
    "INDEX": "a #typed.attribute",
    "$END": "the end of the file",
}


class Source:
    """A program's text, and positions in it."""

    def __init__(self, text: str, file: str, first_line: int = 1) -> None:
        self.text = text.removeprefix("\ufeff")
        self._file = file
        self._lines_before = first_line - 1
        if len(self.text.encode(errors="replace")) > MAX_BYTES:
            raise CompileError(f"a source has at most {MAX_BYTES >> 20} MB", Position(file, 1, 1))
        self._lines = [line.rstrip("\r") for line in self.text.split("\n")]

    def position(self, at: Token | UnexpectedInput) -> Position:
        line = at.line or 1
        return Position(self._file, self._lines_before + line, at.column or 1, self._lines[line - 1])

    def position_of_offset(self, offset: int) -> Position:
        line = bisect.bisect_right(self._line_starts, offset) - 1
        column = offset - self._line_starts[line] + 1
        return Position(self._file, self._lines_before + line + 1, column, self._lines[line])

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(line) + 1 for line in self.text.split("\n")[:-1])]

    def tree(self) -> Node:
        try:
            return _grammar().parse(self.text)
        except UnexpectedInput as fault:
            raise CompileError(self._describe(fault), self.position(fault)) from None

    def _describe(self, fault: UnexpectedInput) -> str:
        at = fault.pos_in_stream or 0
        word = re.compile(r"[%@]?[\w.]{1,40}|.|$", re.DOTALL).match(self.text, at)
        found = repr(word[0] if word else "")
        if isinstance(fault, UnexpectedToken) and fault.token.type in ("_END", "$END"):
            found = _DESCRIPTIONS[fault.token.type] if fault.token != "}" else "'}'"
        accepted = fault.interactive_parser.accepts()
        if found == "'\"'" and "STRING" in accepted:
            return "this string does not end on its line"
        names = sorted(
            {_DESCRIPTIONS.get(t) or repr(_grammar().get_terminal(t).pattern.value) for t in accepted}
        )
        expected = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        lower_case = accepted & {"X", "MORETHAN"} and found[1].isalpha()
        hint = "; a tensor type is upper-case sizes, then an element type" if lower_case else ""
        return f"expected {expected}, but found {found}{hint}"


class _Lines(PostLex):
    """Keeps the line breaks that end an op, and enforces the limits on nesting and on ops."""

    always_accept = ("_END", "RBRACE")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[tuple[Token, bool]] = []  # each open bracket, and whether it starts a body
        last: Token | None = None
        in_op = has_body = in_epi = False
        ops = 0
        for token in stream:
            between_ops = not opened or opened[-1][1]
            if token.type == "_END" or (token.type == "RBRACE" and between_ops):
                if in_op and between_ops and last != ",":
                    yield Token.new_borrow_pos("_END", token.value, token)
                    in_op = has_body = False
                if token.type == "_END":
                    continue
            if token.type == "OP":
                in_epi, ops = (in_epi, ops + 1) if opened else (token == "epi.func", 0)
                if in_epi and ops > MAX_OPS:
                    raise TokenError(token, f"a function has at most {MAX_OPS:,} ops")
            in_op, has_body = True, has_body or token.type == "SYMBOL"
            if token.type in ("LPAR", "LSQB", "LBRACE"):
                starts_body = token.type == "LBRACE" and has_body and between_ops and last != "attributes"
                opened.append((token, starts_body))
                if len(opened) > MAX_NESTING:
                    raise TokenError(token, f"brackets nest at most {MAX_NESTING} deep")
                if starts_body:
                    in_op = has_body = False
            elif token.type in ("RPAR", "RSQB", "RBRACE") and opened:
                opened.pop()
            last = token
            yield token
        if opened:
            raise TokenError(opened[-1][0], f"this '{opened[-1][0]}' is never closed")
        if in_op and last is not None:
            yield Token("_END", "", last.end_pos, last.end_line, last.end_column)


@cache
def _grammar() -> Lark:
    text = resources.files(__package__ or "").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(text + literal_grammar(), parser="lalr", postlex=_Lines())
