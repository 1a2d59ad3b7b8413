"""JSON files are read a piece at a time, and give what `json.loads` gives."""

import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybrid3d.data import json_files
from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
ROWS = st.lists(
    st.dictionaries(st.text(max_size=3), SCALARS | st.lists(SCALARS, max_size=2)), max_size=4
)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    rows=ROWS,
    chunk=st.integers(1, 9),
    indent=st.sampled_from([None, 1]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    as_ascii=st.booleans(),
)
def test_rows_do_not_depend_on_where_pieces_end(
    rows, chunk, indent, encoding, as_ascii, tmp_path, monkeypatch
):
    monkeypatch.setattr(json_files, "CHUNK_BYTES", chunk)
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(rows, indent=indent, ensure_ascii=as_ascii), encoding)
    assert [row for _, row in read_rows(str(path))] == rows

    lines = [json.dumps(row, ensure_ascii=as_ascii) for row in rows]
    path.write_text("\n\n".join(lines), encoding)
    wanted = [(f"{path}, line {2 * index + 1}", row) for index, row in enumerate(rows)]
    assert list(read_rows(str(path))) == wanted


@pytest.mark.parametrize(
    "text", ['[{"a": 1},\n {"b": tru}]', '[{"a": 1}\n{}]', '[{"a": 1},\n]', '[\n{"a": "b', "[{}\n"]
)
def test_a_broken_array_is_refused_at_the_line_that_json_names(text, tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK_BYTES", 3)
    (path := tmp_path / "rows.json").write_text(text)
    with pytest.raises(InputError, match=r"not valid JSON: .*line 2"):
        list(read_rows(str(path)))


@pytest.mark.parametrize("separator", [",", "\n"])
def test_a_large_file_is_never_in_memory(separator, tmp_path):
    text = separator.join([json.dumps({"image": "x" * 100_000})] * 300)
    (path := tmp_path / "rows.json").write_text(f"[{text}]" if separator == "," else text)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(str(path))) == 300
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()
