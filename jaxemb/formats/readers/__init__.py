"""The layouts that a user's file may have, and the choice of one."""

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
"""Of those that share an extension, the first has the files that none claims."""


def named_format(format: str) -> tuple[FileFormat, str]:
    """The layout and the variant that `--format NAME` or `--format NAME:VARIANT` stands for."""
    name, _, variant = format.partition(":")
    layouts = {layout.name: layout for layout in FORMATS}
    if (layout := layouts.get(name)) is None:
        raise InputError(f"{name!r:.40} is not one of the formats, {', '.join(layouts)}")
    if variant and layout.variants is not None and variant not in layout.variants:
        forms = ", ".join([name, *(f"{name}:{known}" for known in layout.variants)])
        raise InputError(f"{format!r:.40} is not one of {forms}")
    return layout, variant


def detect_format(file: TextFile, request: Request) -> FileFormat:
    """By the extension. Where that leaves several, by which of them claims the first lines."""
    path = PurePath(file.path.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix
    by_name = [layout for layout in FORMATS if suffix in layout.suffixes]
    if len(by_name) == 1:
        return by_name[0]
    if not (request.examples or request.needs_columns):
        return by_name[0] if by_name else plain_text.TEXT  # any line is a text
    claimants = [layout for layout in by_name or FORMATS if layout.recognizes(file.sample, request)]
    if len(claimants) > 1:
        names = [layout.name for layout in claimants]
        raise InputError(
            f"{file.name} could be read as {' or as '.join(names)}. Choose with"
            f" {' or '.join(f'--format {name}' for name in names)} (in a config, data.format)."
        )
    return [*claimants, *by_name, csv_files.TSV if request.needs_columns else plain_text.TEXT][0]
