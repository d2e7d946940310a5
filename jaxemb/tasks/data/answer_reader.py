"""Reading questions' answers, and finding each in its context."""

import ast
import contextlib
import json
import re
import warnings
from typing import NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats.records import Record
from jaxemb.tasks.data.columns import Columns, UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader, optional_field
from jaxemb.tasks.data.examples import Passage
from jaxemb.tasks.data.labels import without_zero_fraction
from jaxemb.text.words import as_string


class Answer(NamedTuple):
    text: str
    start: int


class FirstOfSeveral(Answer):
    """An answer that came with no start, and that its context has more than once."""


Answers = tuple[Answer, ...]


class AnswerReader(ExampleReader):
    usual_columns = UsualColumns(labels=("answers", "answer"))
    pairs = True

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        question, context = super().texts(record, columns)
        return question, as_string(context)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Answers:
        context = as_string(texts[1])
        is_legacy = self.spec.legacy_labels
        is_impossible = str(optional_field(record, "is_impossible")).lower() in ("true", "1")
        if is_impossible and not is_legacy:
            return ()
        if isinstance(value, str) and value.strip() not in context:
            value = _parse_cell(value)

        answers = []
        for given, start in _texts_and_starts(value, record, is_legacy):
            text = "" if given is None else str(given).strip()
            if is_legacy and not _is_exact(text, str(start), context):
                start = None
            if text:
                answers.append(_locate(text, _position(start, record.where), context, record.where))
        return tuple(answers)


class _WithoutNumPy(ast.NodeTransformer):
    def visit_Call(self, call: ast.Call) -> ast.AST:
        """`array([5], dtype=int32)` and `np.int64(5)` stand for their first arguments."""
        return self.visit(call.args[0]) if call.args else call


def _parse_cell(cell: str) -> object:
    """The list or dict that JSON, pandas or `datasets` wrote into a cell, or else the cell."""
    if cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        not_a_value = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*not_a_value), warnings.catch_warnings(action="ignore"):
            expression = ast.parse(cell.strip(), mode="eval")
            return ast.literal_eval(_WithoutNumPy().visit(expression))
    return cell


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _texts_and_starts(
    value: object, record: Record, is_legacy: bool
) -> list[tuple[object, object]]:
    """From SQuAD's list of objects, its columns turned into lists, or bare strings."""
    if not isinstance(value, dict) and not any(isinstance(x, dict) for x in _as_list(value)):
        starts = optional_field(record, "answer_start")
        starts = _parse_cell(starts) if isinstance(starts, str) else starts
        if is_legacy or not isinstance(starts, list):
            starts = [starts] * len(_as_list(value))
        value = {"text": value, "answer_start": starts}

    found: list[tuple[object, object]] = []
    for answer in _as_list(value):
        if not isinstance(answer, dict) or not {"text", "answer_start"} <= answer.keys():
            raise InputError(f"{record.where}: an answer needs 'text' and 'answer_start'.")
        texts, starts = _as_list(answer["text"]), _as_list(answer["answer_start"])
        if any(texts) and len(texts) != len(starts):
            raise InputError(
                f"{record.where}: {len(texts)} answer(s), but {len(starts)} in 'answer_start'."
            )
        found += zip(texts, starts, strict=False)
    return found


def _is_exact(text: str, start: str, context: str) -> bool:
    return start.isdecimal() and context.startswith(text, int(start))


def _position(start: object, where: str) -> int | None:
    written = "" if start is None else without_zero_fraction(str(start).strip())
    if written in ("", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,18}", written):
        raise InputError(
            f"{where}: 'answer_start' must be the number of a character, from 0, not {start!r:.40}."
        )
    return int(written)


def _locate(text: str, start: int | None, context: str, where: str) -> Answer:
    """The occurrence nearest to `start`. With none, the first that is not inside a longer word."""
    if text not in context:
        raise InputError(f"{where}: the answer {text!r:.60} is not in the context.")
    if start is not None:
        before, after = context.rfind(text, 0, start + len(text)), context.find(text, start)
        found = [position for position in (before, after) if position >= 0]
        return Answer(text, min(found, key=lambda position: abs(position - start)))
    whole_words = list(re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", context))
    occurrences = whole_words or list(re.finditer(re.escape(text), context))
    kind = FirstOfSeveral if len(occurrences) > 1 else Answer
    return kind(text, occurrences[0].start())
