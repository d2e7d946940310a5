"""Tokenizer folders against AutoTokenizer: as read, as stored by jaxemb, and as exported."""

import functools
import io
import json
import pickle
import warnings

import pytest
import sentencepiece
import tokenizers

from jaxemb.batching.special_tokens import Template, add_special_tokens
from jaxemb.checkpoint.huggingface import hub
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.errors import Caveats, JaxembWarning, ModelError
from jaxemb.text.alignment import align
from jaxemb.text.tokenizers import BERT_SPECIAL_TOKENS
from jaxemb.text.words import Text
from tests.checkpoint.random_folders import learned_merges

CORPUS = [
    "The river rose, and the miller counted his sacks again.",
    "Hypatia's naïve co-op can't pay 12,50 € for crème brûlée!",
    '東京 は 広い, said "the growers" [E1] who had planted <early>.',
]
TEXTS = [
    *CORPUS,
    "  Two  spaces,\ta tab ``and'' ＷＩＤＥ letters ǂ 🙂 ",
    "[E1] Ibuprofen[/E1] or ibuprofen [e1]",
]
ANGLES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def merges(trainer, special):
    trainer.train_from_iterator(CORPUS, 330, 1, special_tokens=special, show_progress=False)
    model = json.loads(trainer.to_str())["model"]
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(lines)}


def unigram(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, *map(str.lower, CORPUS)]),
        model_writer=model,
        vocab_size=120,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@functools.cache
def older_tokenizers(**options):
    """For each model type, the files of a tokenizer from before there was tokenizer.json."""
    letters = sorted(set("".join(TEXTS) + "".join(TEXTS).lower()) - set(" \t🙂"))
    words = [*letters, *(f"##{letter}" for letter in letters), "the", "river", "東京"]
    wordpiece = {"vocab.txt": "\n".join([*BERT_SPECIAL_TOKENS, *words, ""])}
    fairseq = {"sentencepiece.bpe.model": unigram(**options)}
    ends = {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "pad_id": 0, **options}
    albert = unigram(**ends, unk_id=1, bos_id=2, eos_id=3, control_symbols=["[MASK]"])
    deberta = unigram(**ends, bos_id=1, eos_id=2, unk_id=3, pad_piece="[PAD]", unk_piece="[UNK]")
    xlnet = unigram(
        control_symbols=["<cls>", "<sep>", "<pad>", "<mask>", "<eod>"],
        user_defined_symbols=["<eop>", ".", '"', "-", "€"],
        **options,
    )
    qwen = merges(tokenizers.ByteLevelBPETokenizer(), ["<|endoftext|>"])
    return {
        **dict.fromkeys(("bert", "distilbert", "electra", "nomic_bert"), wordpiece),
        **dict.fromkeys(("qwen2", "qwen3"), qwen),
        "mpnet": {"vocab.txt": "\n".join([*ANGLES, *BERT_SPECIAL_TOKENS, *words, ""])},
        "roberta": merges(tokenizers.ByteLevelBPETokenizer(), ANGLES),
        "gpt2": merges(tokenizers.ByteLevelBPETokenizer(), ["<|endoftext|>", *ANGLES]),
        "openai-gpt": merges(tokenizers.CharBPETokenizer(lowercase=True), ["<unk>"]),
        "albert": {"spiece.model": albert},
        "deberta-v2": {"spm.model": deberta},
        "xlm-roberta": fairseq,
        "camembert": fairseq,
        "xlnet": {"spiece.model": xlnet},
    }


@pytest.fixture
def pieces():
    return older_tokenizers()


@pytest.fixture
def make(pieces, tmp_path):
    def make(model_type, settings=(), files=()):
        case = {"do_lower_case": True} if "vocab.txt" in pieces[model_type] else {}
        configs = {
            "config.json": {"model_type": model_type, "vocab_size": 999},
            "tokenizer_config.json": case | dict(settings),
        }
        return write(tmp_path / "older", pieces[model_type] | configs | dict(files))

    return make


def ids(tokenizer, texts):
    template = Template.of(tokenizer, num_types=3)
    return [
        add_special_tokens(template, each.ids).tokens.tolist() for each in tokenizer.tokenize(texts)
    ]


def pair(tokenizer):
    """The ids of two texts, and their token types."""
    first, second = tokenizer.tokenize(CORPUS[:2])
    segment = add_special_tokens(Template.of(tokenizer, num_types=3), first.ids, second.ids)
    return segment.tokens.tolist(), segment.type_ids.tolist()


@pytest.fixture
def agree(transformers, tmp_path):
    def agree(name, texts=TEXTS):
        ours, theirs = read_vocabulary(str(name)), transformers.AutoTokenizer.from_pretrained(name)
        expected = theirs(texts)["input_ids"]
        assert ids(ours, texts) == expected
        assert pair(ours)[0] == theirs(*CORPUS[:2])["input_ids"]
        assert len(ours) == max(theirs.get_vocab().values()) + 1

        stored = pickle.loads(pickle.dumps(ours))
        assert ids(stored, texts) == expected
        assert (pair(stored), stored.files()) == (pair(ours), ours.files())

        config = {"model_type": transformers.AutoConfig.from_pretrained(name).model_type}
        export = tmp_path / f"export-{len(list(tmp_path.iterdir()))}"
        write(export, ours.export_files(77, has_types=True) | {"config.json": config})
        exported = transformers.AutoTokenizer.from_pretrained(export)
        assert exported(texts)["input_ids"] == ids(read_vocabulary(str(export)), texts) == expected
        assert exported.model_max_length == 77
        found = exported(*CORPUS[:2])
        if ours.has_special_tokens:
            types = found.get("token_type_ids", [0] * len(found["input_ids"]))
            assert (found["input_ids"], types) == pair(ours)
        return ours, theirs

    return agree


CASES = [
    ("bert", {}),
    ("bert", {"do_lower_case": False}),
    ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
    ("bert", {"do_lower_case": False, "strip_accents": True}),
    ("bert", {"cls_token": "[MASK]", "unk_token": {"__type": "AddedToken", "content": "[PAD]"}}),
    ("distilbert", {"tokenizer_class": "DistilBertTokenizerFast"}),
    ("electra", {"tokenizer_class": "ElectraTokenizer"}),
    ("mpnet", {}),
    ("roberta", {}),
    ("roberta", {"add_prefix_space": True}),
    ("gpt2", {}),
    ("gpt2", {"add_prefix_space": True, "add_bos_token": True, "bos_token": "<s>"}),
    ("gpt2", {"add_eos_token": True, "cls_token": "<s>", "sep_token": "</s>"}),
    ("openai-gpt", {}),
    ("nomic_bert", {}),
    ("qwen2", {"tokenizer_class": "GPT2Tokenizer"}),
    ("qwen3", {"unk_token": None, "add_eos_token": True}),
    ("albert", {}),
    ("albert", {"do_lower_case": False, "keep_accents": True, "add_prefix_space": False}),
    ("deberta-v2", {}),
    ("deberta-v2", {"do_lower_case": True, "split_by_punct": True}),
    ("deberta-v2", {"add_prefix_space": False, "split_by_punct": True}),
    ("xlm-roberta", {}),
    ("xlm-roberta", {"add_prefix_space": False}),
    ("camembert", {}),
    ("xlnet", {}),
    ("xlnet", {"do_lower_case": True, "keep_accents": True}),
    ("bert", {"additional_special_tokens": ["[E1]", "[/E1]"]}),
    ("bert", {"extra_special_tokens": ["[E1]"], "split_special_tokens": True}),
    ("roberta", {"extra_special_tokens": {"entity_token": "[E1]"}}),
    ("deberta-v2", {"entity_token": "[E1]"}),
]


@pytest.mark.parametrize(("model_type", "settings"), CASES, ids=str)
def test_a_folder_gives_the_ids_of_transformers(make, agree, tmp_path, model_type, settings):
    older = make(model_type, settings)
    _, theirs = agree(older)
    theirs.save_pretrained(tmp_path / "newer")
    agree(write(tmp_path / "newer", {"config.json": (older / "config.json").read_text()}))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
@pytest.mark.filterwarnings("ignore:.*as transformers does")
def test_llamas_class(transformers, agree, tmp_path, model_type, settings):
    """The files are as transformers 4 wrote them, with a normalizer for the spaces."""
    folder = tmp_path / "llama"
    theirs = transformers.LlamaTokenizer(**learned_merges(is_byte_level=False), add_bos_token=True)
    theirs.save_pretrained(folder)
    steps = tokenizers.normalizers
    backend = theirs.backend_tokenizer
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    files = {
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text())
        | settings,
        "config.json": {"model_type": model_type},
    }
    agree(write(folder, files), [*TEXTS, " a  b"])


def test_every_family_has_a_tokenizer_class():
    from jaxemb.checkpoint.families import FAMILIES
    from jaxemb.text.tokenizers import transformers_classes

    assert set(FAMILIES) <= {
        *("llama", "eurobert"),  # transformers has none for these, and goes by the folder
        *transformers_classes.BY_MODEL_TYPE,
        *transformers_classes.ALWAYS_PLAIN,
    }
    assert set(transformers_classes.BY_MODEL_TYPE) == {model_type for model_type, _ in CASES}


@pytest.fixture
def saved(make, transformers, tmp_path):
    """A folder with a tokenizer.json, whose two files are then changed by hand."""

    def saved(model_type, settings=(), whole=()):
        older, folder = make(model_type), tmp_path / "saved"
        transformers.AutoTokenizer.from_pretrained(older).save_pretrained(folder)
        changes = {"tokenizer_config.json": settings, "tokenizer.json": whole}
        files = {
            name: json.loads((folder / name).read_text()) | dict(change)
            for name, change in changes.items()
        }
        return write(folder, files | {"config.json": (older / "config.json").read_text()})

    return saved


@pytest.mark.parametrize(
    ("model_type", "settings", "whole"),
    [
        ("bert", {"do_lower_case": False}, {}),
        ("bert", {"tokenize_chinese_chars": False}, {}),
        ("roberta", {"add_prefix_space": True}, {}),
        ("gpt2", {}, {"normalizer": {"type": "Lowercase"}}),
        ("albert", {"keep_accents": True}, {}),
        ("deberta-v2", {"split_by_punct": True}, {}),
    ],
    ids=str,
)
def test_the_class_overrules_tokenizer_json_with_a_warning(
    saved, agree, model_type, settings, whole
):
    with pytest.warns(JaxembWarning, match="as transformers does"):
        agree(saved(model_type, settings, whole))


@pytest.mark.parametrize(
    "whole", [{}, {"post_processor": None}, {"pre_tokenizer": {"type": "WhitespaceSplit"}}], ids=str
)
def test_a_plain_tokenizer_json_is_taken_as_it_is(saved, agree, whole):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}
    agree(saved("bert", settings, whole))


def test_a_vocabulary_without_a_model_gets_special_tokens(saved):
    folder = saved("bert", whole={"post_processor": None})
    assert ids(read_vocabulary(str(folder / "tokenizer.json")), [""]) == [[2, 3]]


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "deberta-v2"])
def test_added_tokens_of_an_older_folder(make, agree, model_type):
    size = len(read_vocabulary(str(make(model_type))))
    added = {"ibuprofen": size, "[E1]": size + 1}
    added |= {"[MASK]": size - 1} if model_type == "deberta-v2" else {}
    special = {"additional_special_tokens": ["[E1]"]}
    files = {"added_tokens.json": added, "special_tokens_map.json": special}
    ours, _ = agree(make(model_type, files=files))
    assert [found.ids.tolist() for found in ours.tokenize(["ibuprofen", "[E1]"])] == [
        [size],
        [size + 1],
    ]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "albert", "xlnet"])
def test_only_special_tokens_stay_text(make, model_type):
    ours = read_vocabulary(str(make(model_type, {"additional_special_tokens": ["[E1]"]})))
    text = " ".join(["[E1]", *map(ours.piece, ours.special_ids)])
    first, *rest = ours.tokenize([text])[0].ids
    assert ours.piece(first) == "[E1]"
    assert set(rest) & set(ours.special_ids) <= {ours.unknown}


def test_gpt2_opens_with_its_own_bos_token(make, agree):
    ours, _ = agree(make("gpt2"))
    assert ours.piece(ours.opening) == "<|endoftext|>"  # though it has <s> and </s>
    ours, theirs = agree(make("gpt2", files={"special_tokens_map.json": {"bos_token": "<mask>"}}))
    assert ours.opening == theirs.bos_token_id == ours.special_token_settings()["bos_token_id"] == 5


@pytest.mark.parametrize(
    ("model_type", "special"),
    [("gpt2", {"pad_token": "[PAD]"}), ("camembert", {"extra_special_tokens": ["<unk>NOTUSED"]})],
)
def test_an_unread_token_that_the_model_has_no_row_for_is_left_out(
    saved, transformers, model_type, special
):
    folder = saved(model_type)
    whole = (folder / "tokenizer.json").read_text().replace("<unk>NOTUSED", "<old>")
    size = tokenizers.Tokenizer.from_str(whole).get_vocab_size()
    write(folder, {"tokenizer.json": whole, "tokenizer_config.json": special})
    write(folder, {"config.json": {"model_type": model_type, "vocab_size": size}})
    assert len(read_vocabulary(str(folder))) == size
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(theirs) == size + 1
    theirs.save_pretrained(folder)
    assert len(read_vocabulary(str(folder))) == size


def test_the_class_token_moves_between_berts_place_and_xlnets(make, transformers):
    folder = make("xlnet")
    ours, theirs = read_vocabulary(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs(*CORPUS[:2], return_token_type_ids=True)
    assert pair(ours) == (expected["input_ids"], expected["token_type_ids"])
    first = ours.with_summary(last=False)
    assert ids(first, [""]) == [[theirs.cls_token_id, theirs.sep_token_id]]
    assert max(pair(first)[1]) == 1 and pair(first.with_summary(last=True)) == pair(ours)


def test_a_pair_has_no_types_if_the_folder_passes_none(make, agree):
    ours, _ = agree(make("bert", {"model_input_names": ["input_ids", "attention_mask"]}))
    assert not any(pair(ours)[1])
    assert any(pair(read_vocabulary(str(make("albert"))))[1])


@pytest.mark.parametrize(
    ("settings", "files", "named"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, {}, "BertJapaneseTokenizer"),
        ({}, {"config.json": {"tokenizer_class": "PhobertTokenizer"}}, "PhobertTokenizer"),
        ({"tokenizer_class": "XLMRobertaTokenizer"}, {}, "sentencepiece.bpe.model"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, {}, "auto_map"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, {}, "fast_tokenizer_files"),
        ({}, {"added_tokens.json": {"ibuprofen": 900}}, "'ibuprofen' is listed with the id 900"),
        ({}, {"added_tokens.json": "[1"}, "damaged"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(make, settings, files, named):
    with pytest.raises(ModelError, match=named):
        read_vocabulary(str(make("bert", settings, files)))


def test_a_template_with_two_special_tokens_at_one_end_is_refused(saved):
    template = tokenizers.processors.TemplateProcessing(
        single="[CLS] [CLS] $A", special_tokens=[("[CLS]", 2)]
    )
    whole = {"post_processor": json.loads(template.__getstate__())}
    with pytest.raises(ModelError, match="post_processor"):
        read_vocabulary(str(saved("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}, whole)))


def test_an_unknown_class_beside_a_tokenizer_json(saved):
    with pytest.raises(ModelError, match="BertJapaneseTokenizer"):
        read_vocabulary(str(saved("bert", {"tokenizer_class": "BertJapaneseTokenizer"})))
    with pytest.warns(JaxembWarning, match="HerbertTokenizer"):
        read_vocabulary(str(saved("bert", {"tokenizer_class": "HerbertTokenizer"})))


def test_a_cased_vocab_txt_stays_cased_with_a_warning(make):
    with pytest.warns(JaxembWarning, match="do_lower_case"):
        ours = read_vocabulary(str(make("bert", files={"tokenizer_config.json": {}})))
    assert ours.piece(ours.tokenize(["The"])[0].ids[0]) == "T"


def test_the_hub_is_asked_for_every_file_that_counts(make, monkeypatch, tmp_path):
    folder = make("deberta-v2", files={"special_tokens_map.json": {"entity_token": "[E1]"}})

    def get(_, file, cached_only=False):
        if (folder / file).exists() and not cached_only:
            return write(tmp_path / "cache", {file: (folder / file).read_bytes()}) / file
        return None

    monkeypatch.setattr(hub._Repository, "get", get)
    expected = read_vocabulary(str(folder)).files()
    assert read_vocabulary("owner/name").files() == expected

    def get_offline(_, file, cached_only=False):
        if (tmp_path / "cache" / file).exists():
            return tmp_path / "cache" / file
        if not cached_only:
            raise ModelError("no network")
        return None

    monkeypatch.setattr(hub._Repository, "get", get_offline)
    with pytest.warns(JaxembWarning, match="only its cached files"):
        assert read_vocabulary("owner/name").files() == expected
    (tmp_path / "cache" / "spm.model").unlink()
    with pytest.raises(ModelError, match="no network"):
        read_vocabulary("owner/name")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-mpnet-base-v2",
        "openai-community/openai-gpt",
    ],
)
def test_published_tokenizers(agree, ud_sentences, name):
    with warnings.catch_warnings(action="error", category=JaxembWarning):
        ours, theirs = agree(name, [*TEXTS, *ud_sentences])
    # Given a list of words, each word gets the pieces that it has on its own, after a space.
    texts = [Text.of(sentence.split()) for sentence in ud_sentences[:300]]
    for text, (ids, _, ranges) in zip(texts, align(texts, ours, Caveats()), strict=True):
        alone = theirs([f" {word}" for word in text.words], add_special_tokens=False)["input_ids"]
        assert [ids[first:last].tolist() for first, last in ranges] == alone
