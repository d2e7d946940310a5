"""Cutting a pair of texts to fit a model's length."""

from jaxemb.batching.special_tokens import TokenIds


def truncate_pair(
    first: TokenIds, second: TokenIds, room: int, favour_first: bool = False
) -> tuple[TokenIds, TokenIds]:
    """Keep `room` tokens in all, cutting the longer text first.

    If both must be cut and `room` is odd, the spare token goes to the longer text, as in
    transformers. With `favour_first` it goes to the first, as in BERT's own fine-tuning code.
    """
    first_gets_spare = favour_first or len(first) > len(second)
    second_share = room // 2 if first_gets_spare else room - room // 2
    second = second[: max(second_share, room - len(first))]
    return first[: room - len(second)], second
