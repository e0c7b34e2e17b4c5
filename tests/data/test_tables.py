"""Irregular CSV and TSV files give the records of the regular file, or a message with the cause."""

import unicodedata

import pytest

from megatron_ext.data.readers.records import RecordReader
from megatron_ext.utils.errors import MissingKeyError, UserError

STRAY_QUOTE_ROWS = ['1\t"the cat', "2\ta dog", '3\tthe bird is 5"', "4\tthe hill"]


@pytest.fixture
def read_table(tmp_path):
    def read_lines(name, lines, keys=("text",)):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return ["|".join(record.values) for record in RecordReader(tmp_path / name, keys)]

    return read_lines


@pytest.mark.parametrize("blank_row", [",", "", " , ", '"",""'])
@pytest.mark.parametrize("keys", [["text"], ["2"]])
def test_blank_row_between_records_is_reported_once(read_table, tmp_path, capsys, blank_row, keys):
    lines = ["id,text", "1,a", blank_row, "2,b", blank_row, "3,c"]
    assert read_table("a.csv", lines, keys)[-3:] == ["a", "b", "c"]
    list(RecordReader(tmp_path / "a.csv", keys))
    (warning,) = capsys.readouterr().out.splitlines()
    assert "a.csv, line 3: skipping this blank row" in warning


def test_blank_cell_of_a_single_column_is_reported(read_table, capsys):
    assert read_table("a.csv", ["text", "a", "", "b"]) == ["a", "b"]
    assert "line 3: skipping this blank row" in capsys.readouterr().out


def test_blank_rows_outside_the_records_are_not_reported(read_table, capsys):
    assert read_table("a.csv", ["", "Title", ",", "id,text", "1,a", ",", ""]) == ["a"]
    assert not capsys.readouterr().out


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "second_table",
    [
        ["topic,text", "y,b"],
        ["\ufeffTOPIC, Text", "y,b"],
        ['"topic","text"', '"y","b"'],
        [",source,topic,text", "0,web,y,b"],
    ],
)
def test_later_header_applies_to_the_rows_below_it(read_table, capsys, delimiter, second_table):
    lines = [line.replace(",", delimiter) for line in ["text,topic", "a,x", *second_table]]
    assert read_table("a.csv", lines) == ["a", "b"]
    assert "line 3: skipping a repeated header" in capsys.readouterr().out
    assert read_table("b.csv", lines, ["text", "topic"]) == ["a|x", "b|y"]


def test_padded_title_that_equals_the_key_is_not_the_header(read_table):
    assert read_table("a.csv", ["Text,,", ",,", "id,text,topic", "1,a,x"]) == ["a"]


def test_later_header_without_a_key_is_rejected(read_table):
    with pytest.raises(MissingKeyError, match="line 3: expected 'text' but found 'id', 'body'"):
        read_table("a.csv", ["id,text,topic", "1,a,x", "id,body,topic", "2,b,y"])


def test_later_header_with_another_delimiter_is_rejected(read_table):
    with pytest.raises(UserError, match="line 3: this header has the delimiter ';'"):
        read_table("a.csv", ["text,topic", "a,x", "text;topic", "b;y"])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["text,topic", "a,x", "source,text"], ["a", "source"]),
        (["text", "a", "text"], ["a", "text"]),
    ],
)
def test_row_that_may_be_a_header_is_read_and_reported(read_table, capsys, lines, expected):
    assert read_table("a.csv", lines) == expected
    assert "line 3: this row looks like a header" in capsys.readouterr().out


def test_record_that_contains_column_names_is_not_a_header(read_table, capsys):
    lines = ["id,kind,text", "7,text,id", "a,text,It is a sentence!"]
    assert read_table("a.csv", lines, ["text", "kind"]) == ["id|text", "It is a sentence!|text"]
    assert not capsys.readouterr().out


def test_stray_quotes_are_text_in_a_tsv_with_an_optional_last_column(read_table, capsys):
    actual = read_table("a.tsv", ["id\ttext\tnote", "0\ta\tchecked", *STRAY_QUOTE_ROWS])
    assert actual == ["a", '"the cat', "a dog", 'the bird is 5"', "the hill"]
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["id\ttext", '0\t"a ""red"" dog"', *STRAY_QUOTE_ROWS]),
        ("a.tsv", ["text\tnote", '"a ""red"" dog"\tx', '"the cat\tis 5"']),
        ("a.tsv", ["text", "a", '"the cat', "a dog", 'the bird is 5"']),
        ("a.csv", ["id,text", "0,a", *(row.replace("\t", ",") for row in STRAY_QUOTE_ROWS)]),
    ],
)
def test_quotes_that_may_merge_rows_or_cells_are_reported(read_table, capsys, name, lines):
    read_table(name, lines)
    assert "line 3: a quoted cell contains text that looks like" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("a.csv", ["id,text", '1,"Dear all', 'Thanks, Ann"'], "Dear all\nThanks, Ann"),
        ("a.csv", ["id,text", '1,"a', 'b"'], "a\nb"),
        ("a.csv", ["text", '"a', 'b"'], "a\nb"),
        ("a.tsv", ["id\ttext", '1\t"a', 'b"'], "a\nb"),
    ],
)
def test_multi_line_text_is_not_reported(read_table, capsys, name, lines, expected):
    assert read_table(name, lines) == [expected]
    assert not capsys.readouterr().out


@pytest.mark.parametrize("file_form", ["NFC", "NFD"])
@pytest.mark.parametrize("key_form", ["NFC", "NFD"])
def test_keys_match_names_in_any_unicode_form(read_table, file_form, key_form):
    name = unicodedata.normalize(file_form, "Légende")
    keys = [unicodedata.normalize(key_form, "légende")]
    assert read_table("a.csv", [f"id;{name}", "1;a"], keys) == ["a"]
    assert read_table("a.jsonl", [f'{{"{name}": "a"}}'], keys) == ["a"]


def test_header_in_another_encoding_is_rejected_as_not_utf8(tmp_path):
    (tmp_path / "a.csv").write_text("id,légende\n1,a\n", "cp1252")
    with pytest.raises(UserError, match="line 1: the text is not UTF-8"):
        list(RecordReader(tmp_path / "a.csv", ["légende"]))


def test_error_for_a_footer_line_shows_it(read_table):
    with pytest.raises(UserError, match=r"line 3: .*delete the row 'Exported today'"):
        read_table("a.csv", ["id,text", "1,a", "Exported today"])
