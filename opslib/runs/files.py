"""Files that a crash cannot leave partly written."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from opslib.common.limits import read_input_file
from opslib.errors import OpsError


@contextmanager
def open_atomic(path: Path) -> Iterator[TextIO]:
    """After a crash, `path` has either the complete old text or the complete new text."""
    path = path.resolve()  # so that a symbolic link is not replaced
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as directory:
        temporary_file = Path(directory, path.name)
        with temporary_file.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_file.replace(path)


def write_atomically(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text)


def write_model(path: Path, model: BaseModel) -> None:
    # Not model_dump_json, which rejects a lone surrogate. `open_atomic` replaces one.
    values = model.model_dump(by_alias=True)
    text = json.dumps(values, indent=2, ensure_ascii=False, default=to_jsonable_python)
    write_atomically(path, text + "\n")


def read_model[M: BaseModel](path: Path, model: type[M], *, advice: str) -> M:
    """Read `path`, or raise an OpsError that names the first problem and ends in `advice`."""
    try:
        return model.model_validate_json(read_input_file(path).decode("utf-8-sig"))
    except ValidationError as error:
        first_error = error.errors()[0]
        problem = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
    except (OSError, UnicodeDecodeError) as error:
        problem = str(error)
    raise OpsError(f"{path} cannot be read ({problem}). {advice}")
