"""Commands that look at what a model knows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.errors import InputError

if TYPE_CHECKING:
    from jaxemb.analysis.probes import Probe
    from jaxemb.analysis.senses import Senses


Word = Annotated[str, typer.Argument(help="In any letter case.")]
Corpus = Annotated[str, typer.Option(help="A file, folder or glob of text.")]
Layer = Annotated[int, typer.Option(help="0 is the input layer, and -1 the last.")]
Top = Annotated[int, typer.Option(help="How many to give.")]


def _saved(result: "Senses | Probe", outputs: Sequence[str]) -> None:
    from jaxemb.progress import say

    for output in outputs:
        result.save(output)
        say(f"Wrote {output}.")


def neighbors(
    word: Word,
    context: Annotated[str | None, typer.Option(help="A sentence that uses the word.")] = None,
    corpus: Annotated[
        str | None, typer.Option(help="Text, or what embed wrote with this model and layer.")
    ] = None,
    model: Annotated[str | None, arguments.MODEL] = None,
    vectors: Annotated[
        str | None, typer.Option(help="Search a GloVe or word2vec file instead.")
    ] = None,
    top: Top = 10,
    layer: Layer = -1,
    all_words: Annotated[
        bool, typer.Option("--all-words", help="Search every word, not just this one.")
    ] = False,
    pretokenized: arguments.Pretokenized = False,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
    as_json: arguments.Json = False,
) -> None:
    """Find the uses in a corpus that are nearest to a word in a sentence."""
    if vectors and not (context or corpus or model):
        return display.result(jaxemb.static_neighbors(word, vectors, top=top), as_json)
    if vectors or not (context and corpus and model):
        raise InputError("Give --context, --corpus and --model, or else just --vectors.")
    options = arguments.reading(format, column, encoding, pretokenized)
    options |= {"top": top, "layer": layer, "all_words": all_words}
    return display.result(jaxemb.neighbors(word, context, corpus, model, **options), as_json)


def senses(
    word: Word,
    corpus: Corpus,
    model: arguments.Model,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", "-o", help="A .html page, or a .png, .svg or .pdf. May repeat."),
    ] = None,
    count: Annotated[int | None, typer.Option(help="Of senses. By default, the best.")] = None,
    layer: Layer = -1,
    limit: Annotated[int, typer.Option(help="The most sentences to use.")] = 1000,
    pretokenized: arguments.Pretokenized = False,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
    as_json: arguments.Json = False,
) -> None:
    """Cluster a word's uses into senses."""
    from jaxemb.analysis.pictures import check_name

    for output in outputs or ():
        check_name(output, has_page=True)
    options = arguments.reading(format, column, encoding, pretokenized)
    found = jaxemb.senses(word, corpus, model, count=count, layer=layer, limit=limit, **options)
    display.result(found if as_json else found.typical(5), as_json)
    _saved(found, outputs or ())


def probe(
    kind: Annotated[Literal["pos", "senses"], typer.Argument(help="What to test each layer on.")],
    train: Annotated[str, typer.Option(help="Tagged text, such as CoNLL-U; or SemCor.")],
    eval: Annotated[str, typer.Option(help="More tagged text; or the Senseval sets.")],
    model: arguments.Model,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A .png, .svg or .pdf plot.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="The most training sentences; or uses of each sense.")
    ] = None,
    wordnet: Annotated[
        str | None, typer.Option(help="WordNet 3.0's index.sense. By default, Debian's.")
    ] = None,
    format: arguments.Format = None,
    label_column: arguments.LabelColumn = None,
    encoding: arguments.Encoding = None,
    as_json: arguments.Json = False,
) -> None:
    """Test what each layer knows of parts of speech, or of word senses."""
    from jaxemb.analysis.pictures import check_name

    if output:
        check_name(output, has_page=False)
    options = {"format": format, "label_column": label_column, "encoding": encoding}
    found = jaxemb.probe(kind, train, eval, model, limit=limit, wordnet=wordnet, **options)
    display.result(found, as_json)
    _saved(found, [output] if output else [])


def distill(
    corpus: Annotated[str, typer.Argument(help="A file, folder or glob of text.")],
    model: arguments.Model,
    output: Annotated[
        str, typer.Option("--output", "-o", help="A word2vec file: binary if it ends in .bin.")
    ],
    size: Annotated[int, typer.Option(help="The most words to keep.")] = 100_000,
    layer: Layer = -1,
    pretokenized: arguments.Pretokenized = False,
    format: arguments.Format = None,
    column: arguments.Column = None,
    encoding: arguments.Encoding = None,
) -> None:
    """Make static vectors: each word's mean over its uses in a corpus."""
    from jaxemb.progress import say

    options = arguments.reading(format, column, encoding, pretokenized)
    jaxemb.distill(corpus, model, output, size=size, layer=layer, **options)
    say(f"Wrote {output}.")
