"""GSM8K (Cobbe et al., 2021) as verl's parquet rows."""

from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError
from hybrid3d.models.hub import download

SOURCE = "openai/gsm8k"
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def write_gsm8k(out: Path, source: Path | None) -> dict[Path, int]:
    """Write train.parquet and test.parquet to `out`, and return each file's number of rows.

    The raw data comes from the folder `source`, or from the Hugging Face Hub if that is None.
    """
    folder = source.expanduser() if source else _download()
    if folder.resolve() == out.resolve():
        raise InputError(f"--out is the same folder as --source ({out}); choose another")
    tables = {out / f"{split}.parquet": _convert(folder, split) for split in ("train", "test")}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path, rows in tables.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error}") from error
    return {path: len(rows) for path, rows in tables.items()}


def _download() -> Path:
    try:
        return download(SOURCE, repo_type="dataset", allow_patterns="main/*") / "main"
    except InputError as error:
        raise InputError(f"cannot download {SOURCE} ({error}); use --source FOLDER") from error


def _convert(folder: Path, split: str) -> list[dict[str, Any]]:
    if not (paths := sorted(folder.glob(f"{split}[.-]*"))):
        raise InputError(f"{folder} has no {split}.jsonl, {split}.jsonl.gz or {split}.parquet")
    rows = []
    for index, (where, row) in enumerate(read_rows(str(paths[0]))):
        question, answer = row.get("question"), row.get("answer")
        if not (isinstance(question, str) and isinstance(answer, str) and "#### " in answer):
            raise InputError(f"{where}: expected a `question`, and an `answer` ending in `#### N`")
        truth = answer.rpartition("#### ")[2].strip().replace(",", "")
        rows.append(
            {
                "data_source": SOURCE,
                "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": {
                    "split": split,
                    "index": index,
                    "answer": answer,
                    "question": question,
                },
            }
        )
    return rows
