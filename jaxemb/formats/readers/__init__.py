"""The formats that a user's file may have, and how one is chosen."""

from pathlib import PurePath

from jaxemb.errors import InputError
from jaxemb.formats.decoding import COMPRESSED_SUFFIXES, TextFile
from jaxemb.formats.readers import json, plain_text, trees
from jaxemb.formats.readers.conll import conll2003, conll2012, conllu
from jaxemb.formats.readers.file_format import FileFormat, Request
from jaxemb.formats.readers.tables import csv_files, excel, parquet

FORMATS = (
    plain_text.TEXT,
    csv_files.CSV,
    csv_files.TSV,
    excel.XLSX,
    json.JSON,
    parquet.PARQUET,
    conll2003.CONLL,
    conll2012.CONLL_2012,
    conllu.CONLLU,
    trees.TREES,
)
"""Of formats that share an extension, the first reads any file that none of them recognizes."""


def named_format(format: str) -> tuple[FileFormat, str]:
    """The format and the variant that `--format NAME` or `--format NAME:VARIANT` stands for."""
    name, _, variant = format.partition(":")
    by_name = {each.name: each for each in FORMATS}
    if name not in by_name:
        raise InputError(f"{name!r:.40} is not one of the formats, {', '.join(by_name)}")
    variants = by_name[name].variants
    if variant and variants is not None and variant not in variants:
        forms = ", ".join([name, *(f"{name}:{known}" for known in variants)])
        raise InputError(f"{format!r:.40} is not one of {forms}")
    return by_name[name], variant


def detect_format(file: TextFile, request: Request) -> FileFormat:
    """By the extension. If that does not decide, by which format recognizes the first lines."""
    path = PurePath(file.path.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix
    by_suffix = [each for each in FORMATS if suffix in each.suffixes]
    fallback = csv_files.TSV if request.needs_columns else plain_text.TEXT
    default = by_suffix[0] if by_suffix else fallback
    wants_only_text = not (request.examples or request.needs_columns)  # which any line can be
    if len(by_suffix) == 1 or wants_only_text:
        return default
    by_content = [each for each in by_suffix or FORMATS if each.recognizes(file.sample, request)]
    if len(by_content) > 1:
        names = [each.name for each in by_content]
        flags = " or ".join(f"--format {name}" for name in names)
        raise InputError(
            f"{file.name} could be read as {' or as '.join(names)}. Choose with {flags} (in a"
            " config, data.format)."
        )
    return by_content[0] if by_content else default
