import numpy as np
import pytest

from jaxemb.text.tokenizers import BERT_SPECIAL_TOKENS, Tokenizer
from tests.tiny import prepared


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """A corpus in which each token's id, less 5, is its position. Words have up to 3 pieces."""
    random, pieces, lines = np.random.default_rng(0), [], []
    for _ in range(80):
        for _ in range(random.integers(1, 8)):
            words = []
            for size in random.integers(1, 4, random.integers(1, 9)):
                names = [f"w{len(pieces) + part:05}" for part in range(size)]
                pieces += [names[0], *(f"##{name}" for name in names[1:])]
                words.append("".join(names))
            lines.append(" ".join(words))
        lines.append("")
    folder = tmp_path_factory.mktemp("numbered")
    (folder / "text").write_text("\n".join(lines))
    tokenizer = Tokenizer.wordpiece([*BERT_SPECIAL_TOKENS, *pieces])
    return prepared([folder / "text"], tokenizer, folder / "corpus")
