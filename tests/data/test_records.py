"""`RecordReader` on each format, on variants of the same records, and on malformed files."""

import csv
import gzip
import io
import json
from compression import zstd

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.data.readers.record_formats import MAX_NESTING, MAX_RECORD_CHARACTERS
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.utils.errors import UserError

ROWS = [("Café, s'il vous plaît; merci", "1"), ('She said "no".\nHe left.', "0"), ("中文", "2.50")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def format_table(rows, **dialect) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def read_values(path, content, keys=("text", "label"), **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.values for record in RecordReader(path, keys, **options)]


FILE_VARIANTS = {
    "a.jsonl": JSONL,
    "bom é.JSONL": "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL.replace('"text"', '"Text"').replace('"2.50"', "2.50"),
    "array.json": json.dumps(OBJECTS),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "concatenated.json": "".join(f"\ufeff{json.dumps([row])}\n" for row in OBJECTS),
    "a.csv": format_table([("text", "label"), *ROWS]),
    "semicolons.csv": "\ufeff" + format_table([("TEXT", " Label"), *ROWS, ("", "")], delimiter=";"),
    "titled.csv": "Reviews, 2020\n\n" + format_table([("text", "label"), *ROWS]),
    "sheet.tsv": format_table([("text", "label"), *ROWS], delimiter="\t"),
    "quoted.tsv": format_table([("text", "label"), *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "windows.csv": format_table([("text", "label"), *ROWS], lineterminator="\n").replace(
        "\n", "\r\n"
    ),
    "concatenated.csv": "".join("\ufeff" + format_table([("text", "label"), row]) for row in ROWS),
    "leading blank lines.csv": "\n" * 99 + format_table([("text", "label"), *ROWS]),
    "semicolons.tsv": format_table([("text", "label"), *ROWS], delimiter=";"),
    "titled.tsv": 'The "best" reviews\n' + format_table([("text", "label"), *ROWS], delimiter="\t"),
    "multi-line header.csv": format_table([("text", "label", "my\nnote"), *ROWS]),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: zstd.compress(data[:20]) + zstd.compress(data[20:]),
}


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_records(tmp_path, name, extension):
    assert (
        read_values(
            tmp_path / (name + extension), COMPRESSORS[extension](FILE_VARIANTS[name].encode())
        )
        == ROWS
    )


def test_parquet_values_are_converted_to_text(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"Label": [1, 2], "text": ["a", None]}), path)
    assert read_values(path, path.read_bytes()) == [("a", "1"), ("", "2")]


def test_plain_text_keeps_blank_lines_and_breaks_only_at_line_ends(tmp_path):
    assert read_values(tmp_path / "a.txt", "a\u2028b\r\n\nc", ["text"]) == [
        ("a\u2028b",),
        ("",),
        ("c",),
    ]


@pytest.mark.parametrize(
    "texts", [['"Hi," he said.', "b"], ['"never closed', "b"], ['"Whole"', 'a 5" nail']]
)
def test_headerless_tsv_keeps_literal_quotes(tmp_path, texts):
    content = "".join(f"x\t{i}\t\t{text}\n" for i, text in enumerate(texts))
    assert read_values(tmp_path / "a.tsv", content, ["4", "2"]) == [
        (texts[0], "0"),
        (texts[1], "1"),
    ]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize(
    "rows",
    [
        [('"It opens here', "1"), ("goes on", "0"), ('and closes here."', "1")],
        [('"It opens', 'and closes"'), ("b", "0")],
        [("a", "1"), ('"A whole quotation."', "0"), ("c", "1")],
        [("a, b", "1"), ('"A whole quotation, with a comma."', "0"), ("c", "1")],
    ],
)
def test_literal_quotes_that_pair_up_are_still_text(tmp_path, name, rows):
    assert (
        read_values(tmp_path / name, "\n".join(map("\t".join, [("text", "label"), *rows]))) == rows
    )


@pytest.mark.parametrize(
    "content, texts",
    [
        ('text\tn\n"a"\t1\n"b"\t2\n', ["a", "b"]),
        ('text\tn\n"a, b"\t1\nc\t2\nd\t3\n', ["a, b", "c", "d"]),
        ('text\tn\n"a\nb"\t1\nc\t2\nd\t3\n', ["a\nb", "c", "d"]),
    ],
)
def test_spreadsheet_quoting_is_detected_without_doubled_quotes(tmp_path, content, texts):
    assert read_values(tmp_path / "a.tsv", content, ["text"]) == [(text,) for text in texts]


@pytest.mark.parametrize(
    "content, texts",
    [
        ("Text\nMade today\n\nid;text\n1;a\n2;b\n", ["a", "b"]),
        ("Reviews, 2020\nid,text\n1,a\n", ["a"]),
        (
            "kind;text\ntext;a\nfilm;sound, text, light, and more\n",
            ["a", "sound, text, light, and more"],
        ),
        ('text\na, b\n  \n"c, d"\n\n""\ntext\n', ["a, b", "c, d", "", "text"]),
    ],
)
def test_header_is_distinguished_from_titles_and_records(tmp_path, content, texts):
    assert read_values(tmp_path / "a.csv", content, ["text"]) == [(text,) for text in texts]


def test_column_numbers_and_spaces_after_the_delimiter_are_supported(tmp_path):
    assert read_values(tmp_path / "a.csv", "a, b;1\nc;2\n", ["1"]) == [("a, b",), ("c",)]
    assert read_values(tmp_path / "a.csv", "\na, b;1\n \nc, d;2\n", ["1"]) == [("a, b",), ("c, d",)]
    assert read_values(tmp_path / "a.csv", 'label, "text"\n1, "a, b"\n') == [("a, b", "1")]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('ab"\\,;\t\n{}[]é中'), max_size=6))
def test_csv_and_json_writer_output_round_trips(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("variants")
    rows = [(text, "x") for text in texts]
    assert read_values(directory / "a.csv", format_table([("text", "label"), *rows])) == rows
    # Unless some quote is doubled, a cell with tabs and line breaks may be parsed as several rows.
    spreadsheet_rows = (
        [*rows, ('"', "x")] if any({"\t", "\n"} <= {*text} for text in texts) else rows
    )
    assert (
        read_values(
            directory / "a.tsv",
            format_table([("text", "label"), *spreadsheet_rows], delimiter="\t"),
        )
        == spreadsheet_rows
    )
    assert (
        read_values(directory / "a.json", json.dumps([{"text": t, "label": "x"} for t in texts]))
        == rows
    )


def test_json_array_larger_than_the_buffer_keeps_records_and_line_numbers(tmp_path):
    texts = [f"{i} " + "word " * (i % 700) for i in range(2000)]
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": text} for text in texts], indent=1))
    assert list(RecordReader(path, ["text"])) == [(2 + 3 * i, (t,)) for i, t in enumerate(texts)]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: expected 'text' but found 'body'"),
        ("a.jsonl", '# Reviews\n{"text": "a"}', "line 1: not valid JSON .* at '# Reviews'"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds a list"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}', "line 2: the text is not UTF-8"),
        ("a.txt", "a\ncafé\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", "text\na\n".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the JSON array never closes"),
        ("a.json", '[{"text": "a"},\n\n{"text" "b"}]', "line 3: not valid JSON"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: expected 2 cells but found 3"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: .*close each quoted cell"),
        ("a.csv", "kind,body\nfilm,a\ntext,b\n", "expected 'text' but found 'kind', 'body'"),
        ("a.csv", "Made,today\nid,text\n1,a\n", "if the header is 'id,text', delete the rows"),
        ("a.csv", "id;body\n1;a\n", "but found 'id', 'body'"),
        ("a.txt", "id\tText\n1\ta\n", "looks like a header.*end its name in .tsv"),
        ("a.txt", gzip.compress(b"a"), "if it is compressed, end its name in .gz"),
        ("a.csv", "text,text\na,b\n", "2 fields are named 'text'"),
        ("a.txt.gz", gzip.compress(b"a\n" * 9999)[:-9], "Cannot read"),
        ("a.txt.zst", zstd.compress(b"a\n" * 9999)[:-3], "ended before"),
        ("a.txt.zst", b"plain text", "Cannot read"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.docx", b"", "Cannot determine the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_names_the_path_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as caught:
        read_values(tmp_path / name, content, ["text"])
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "name, template",
    [("a.jsonl", '{"text": "@"}'), ("a.json", '[{"text": "@"}]'), ("a.csv", "text\n@")],
)
def test_record_over_the_size_limit_is_rejected(tmp_path, name, template):
    with pytest.raises(UserError, match="over the limit of 16,000,000 characters"):
        read_values(
            tmp_path / name, template.replace("@", "x" * (MAX_RECORD_CHARACTERS + 9)), ["text"]
        )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.tsv"])
def test_huge_compressed_line_is_rejected_at_the_size_limit(tmp_path, name):
    start = {"a.jsonl": b'{"text": "a"}\n', "a.json": b'[{"text": "'}.get(name, b"text\na\n")
    path = tmp_path / f"{name}.zst"
    path.write_bytes(zstd.compress(start) + zstd.compress(b"x" * 10**7) * 10**4)  # 100 GB
    with pytest.raises(UserError, match="over the limit of 16,000,000 characters"):
        list(RecordReader(path, ["text"]).iterate_raw_rows())


def test_skip_bad_records_is_suggested_only_by_commands_that_have_it(tmp_path):
    for skip_bad in (None, False):
        with pytest.raises(UserError) as caught:
            read_values(tmp_path / "a.jsonl", "{", skip_bad=skip_bad)
        assert ("--skip-bad-records" in str(caught.value)) == (skip_bad is False)


def test_reading_continues_after_a_skipped_oversized_line(tmp_path):
    content = "a\n" + "x" * (MAX_RECORD_CHARACTERS + 9) + "\nb\n"
    assert read_values(tmp_path / "a.txt", content, ["text"], skip_bad=True) == [("a",), ("b",)]


def test_record_over_the_nesting_limit_is_rejected(tmp_path):
    def create_nested_record(levels):
        return '{"text": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert read_values(tmp_path / "a.jsonl", create_nested_record(MAX_NESTING), ["text"]) == [
        ("a",)
    ]
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match="nested over the limit"):
            read_values(tmp_path / "a.jsonl", create_nested_record(levels), ["text"])
