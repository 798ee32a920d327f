import pytest

from attention_patch.runtime.settings import Settings, parse_blocks


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("", []),
        (" \n", []),
        ("0-2,39", [0, 1, 2, 39]),
        (" 0 - 2 ; 39, ", [0, 1, 2, 39]),
        ("[0, 1]", [0, 1]),
        ("0\u20132\u00a05", [0, 1, 2, 5]),
        ("\uff11\uff0c\uff13", [1, 3]),
        ("1..2 5 to 6", [1, 2, 5, 6]),
        ("0 -1", [0, 39]),
        ("-3--1", [37, 38, 39]),
        ("38--1", [38, 39]),
    ],
)
def test_dense_blocks_as_people_type_them(text, blocks):
    settings = Settings.read(dense_blocks=text)
    assert [block for block in range(40) if settings.keeps_dense(block, 40)] == blocks


@pytest.mark.parametrize(("text", "word"), [("0,first", "first"), ("1.5", "1.5"), ("3-", "3-"), ("5-2", "5-2")])
def test_what_cannot_be_read_is_named(text, word):
    with pytest.raises(ValueError, match=f"^dense_blocks: .*'{word}'"):
        parse_blocks(text)


@pytest.mark.parametrize(("start", "end"), [(0.8, 0.2), (float("nan"), 1), (0, 2)])
def test_start_and_end_out_of_order(start, end):
    with pytest.raises(ValueError, match="sparse_start"):
        Settings.read(sparse_start=start, sparse_end=end)
