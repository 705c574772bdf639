"""Parses MLIR text of any level. Ops get their source locations, and errors become diagnostics."""

import codecs
import re
import shlex
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import (
    AnyFloat,
    BytesAttr,
    CallSiteLoc,
    DenseIntOrFPElementsAttr,
    FileLineColLoc,
    LocationAttr,
    ModuleOp,
    UnknownLoc,
)
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineExpr,
    AffineMap,
)
from xdsl.parser import AttrParser, Parser, UnresolvedOperand
from xdsl.parser.affine_parser import AffineParser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRTokenKind

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.context import LoomContext
from torchloom.dialects.locations import file_location
from torchloom.dialects.torch_control import CONTROL_OPS
from torchloom.dialects.torch_ops import is_known_op
from torchloom.dialects.verifier import verify
from torchloom.frontend.mlir.locations import Origins

_RESOURCE = re.compile(r'(?<![\w$.-])([\w$.-]+)"?\s*:\s*"0x([0-9A-Fa-f]*)"')
_TORCH_OP = re.compile(r'(?:%[^=\n]*=\s*)?"?(torch\.[\w.]+)')
_LONGEST_TEXT_GIB = 4
_RESOURCE_HEADER_BYTES = 4  # A blob starts with its alignment.
_SEMI_AFFINE = {
    "*": AffineBinaryOpKind.Mul,
    "mod": AffineBinaryOpKind.Mod,
    "floordiv": AffineBinaryOpKind.FloorDiv,
    "ceildiv": AffineBinaryOpKind.CeilDiv,
}


class _Element(AttrParser._TensorLiteralElement):
    def to_type(self, parser: AttrParser, type: Any) -> Any:
        # A hexadecimal number is a float's bits, which xDSL reads as its value.
        if isinstance(type, AnyFloat) and self.span.text.startswith("0x"):
            bits = self.to_int(parser).to_bytes(type.compile_time_size, "little")
            return type.unpack(bits, 1)[0]
        return super().to_type(parser, type)


class _SemiAffineParser(AffineParser):
    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: Any) -> AffineExpr:
        # A flattened size is a product of symbols, which xDSL's own arithmetic refuses.
        if binop.text in _SEMI_AFFINE and not isinstance(rhs, AffineConstantExpr):
            return AffineBinaryOpExpr(_SEMI_AFFINE[binop.text], lhs, rhs)
        return super()._create_binop_expr(lhs, rhs, binop)


# With xDSL's own pattern, an unterminated string takes time exponential in its length.
MLIRLexer._unescaped_characters_regex = re.compile(
    MLIRLexer._unescaped_characters_regex.pattern.replace("]+|", "]++|")
)


class _LoomParser(Parser):
    def __init__(self, text: str, name: str, weights: Mapping[str, bytes]) -> None:
        # Resources are kept here: xDSL shares their names among all modules of the process.
        body, _, metadata = re.split(r"(^\{-#|\Z)", text, maxsplit=1, flags=re.MULTILINE)
        self._resources = dict(_RESOURCE.findall(metadata))
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", body))]
        self._name, self._weights = name, weights
        self._text, self._origins = body, Origins(body)

    def parse(self) -> ModuleOp:
        # xDSL's constructor already reads a token, and so may fail.
        super().__init__(LoomContext(), self._text, self._name)
        is_empty = self._current_token.kind == MLIRTokenKind.EOF
        module = ModuleOp([]) if is_empty else self.parse_module()
        if isinstance(module.location, UnknownLoc):
            module.location = file_location(self._name, 1, 1)
        return module

    def diagnostic(self, position: int, message: str) -> Diagnostic:
        line = bisect_right(self._line_starts, position)
        return Diagnostic(message, self._name, line, position - self._line_starts[line - 1] + 1)

    def parse_operation(self) -> Operation:
        position = self.pos
        try:
            op = super().parse_operation()
        except ParseError:
            # An unsupported op may have its own syntax. Report the op, and not a syntax error.
            head = _TORCH_OP.match(self._text, position)
            if head and not is_known_op(head[1]) and head[1] not in CONTROL_OPS:
                message = f"'{head[1]}' is not supported"
                raise CompileError(self.diagnostic(position, message)) from None
            raise
        # The generic form may list properties among the attributes.
        for key in op.attributes.keys() & getattr(op, "payload", ()):
            op.properties[key] = op.attributes.pop(key)
        place = self.diagnostic(position, "")
        origin, op.location = op.location, file_location(self._name, place.line, place.column)
        if isinstance(origin, FileLineColLoc):
            op.location = CallSiteLoc(op.location, origin)
        return op

    def parse_optional_str_literal(self) -> str | None:
        # xDSL takes a string that is not ASCII for bytes.
        if (data := self.parse_optional_bytes_literal()) is not None:
            return data.decode(errors="replace")
        return super().parse_optional_str_literal()

    def parse_affine_map(self) -> AffineMap:
        return _SemiAffineParser(self._parser_state).parse_affine_map()

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> SSAValue[Any]:
        # No region here has several blocks, so nothing may be used before its definition.
        if operand.operand_name not in self.ssa_values:
            self.raise_error(f"use of undeclared value {operand.span.text}", operand.span)
        return super().resolve_operand(operand, type)

    def parse_comma_separated_list(self, delimiter: Any, parse: Any, context_msg: str = "") -> Any:
        # The results of a linalg.generic are in parentheses if there are several. xDSL prints them
        # so, but reads that as the start of a function type.
        is_generic = (
            self._parser_state.dialect_stack[-1:] == ["linalg"] and parse == self.parse_attribute
        )
        if is_generic and self._current_token.kind == MLIRTokenKind.L_PAREN:
            delimiter = self.Delimiter.PAREN
        return super().parse_comma_separated_list(delimiter, parse, context_msg)

    def _parse_location(self) -> LocationAttr:
        start, depth = self.pos, 0
        while (token := self._current_token).kind != MLIRTokenKind.EOF:
            depth += (token.kind == MLIRTokenKind.L_PAREN) - (token.kind == MLIRTokenKind.R_PAREN)
            if depth < 0:
                break
            self._consume_token()
        return self._origins.of(self._text[start : self.pos]) or UnknownLoc()

    def _parse_tensor_literal_element(self) -> AttrParser._TensorLiteralElement:
        element = super()._parse_tensor_literal_element()
        return _Element(element.is_negative, element.value, element.span)

    def _parse_builtin_dense_resource_attr(self) -> Any:
        with self.in_angle_brackets():
            position = self.pos
            key = self.expect(self.parse_optional_identifier_or_str_literal, "name")
        self.parse_punctuation(":")
        type_ = self._parse_dense_literal_type()
        data = bytes.fromhex(self._resources.get(key, ""))[_RESOURCE_HEADER_BYTES:]
        data = self._weights.get(key, data)
        expected = type_.element_count() * type_.element_type.compile_time_size
        if expected and not data:
            self.raise_error(f"resource '{key}' was left out of the text; print it too", position)
        if len(data) != expected:
            self.raise_error(f"resource '{key}' has {len(data)} of {expected} bytes", position)
        return DenseIntOrFPElementsAttr(type_, BytesAttr(data))


def parse_text(
    text: str, name: str = "<text>", weights: Mapping[str, bytes] | None = None
) -> ModuleOp:
    """`weights` are the resources that the text names but does not hold."""
    parser = _LoomParser(text, name, weights or {})
    try:
        module = parser.parse()
    except ParseError as error:
        message = error.msg.replace("is not registered", "is not supported")
        if message.startswith(" "):  # xDSL's message has only the context.
            message = f"expected an op or '}}'{message}"
        elif message.startswith("Unexpected character"):
            message = f"unexpected character {message[-1]!r}"
        raise CompileError(parser.diagnostic(error.span.start, message)) from None
    except CompileError:
        raise
    except RecursionError:
        raise CompileError(parser.diagnostic(parser.pos, "the text is nested too deeply")) from None
    except Exception as error:  # xDSL's op parsers fail on bad text with exceptions of any kind.
        reason = " ".join(str(error).split()) or "malformed operation"
        raise CompileError(parser.diagnostic(parser.pos, reason)) from None
    verify(module)
    return module


def decode(data: bytes, name: str) -> str:
    if data.startswith(b"ML\xefR"):
        command = shlex.join(["torch-mlir-opt", name, "-o", "text.mlir"])
        advice = f"this is MLIR bytecode; print it as text first: {command}"
        raise CompileError(Diagnostic(advice, name, 1, 1))
    try:
        # Windows PowerShell's `>` writes UTF-16.
        return data.decode("utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = "the text is not UTF-8; save it in that encoding"
        raise CompileError(Diagnostic(message, name, line, 1)) from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _LONGEST_TEXT_GIB << 30:
            message = f"it is more than the {_LONGEST_TEXT_GIB} GiB that a text may be"
            raise CompileError(Diagnostic(message, str(path)))
        return decode(path.read_bytes(), str(path))
    except MemoryError:
        raise CompileError(Diagnostic("there is not enough memory to read it", str(path))) from None
    except OSError as error:
        raise CompileError(Diagnostic(f"cannot read it: {error.strerror}", str(path))) from None
