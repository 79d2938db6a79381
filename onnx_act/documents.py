"""Text and versioned JSON that we write for users and read back."""

import json
import math
import re
from pathlib import Path
from typing import Any

from onnx_act_kernels.errors import InputError


def printable(text: str) -> str:
    """Control characters in names would break XML and could steer a terminal, so they are spelled out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)


def to_json(document: Any) -> str:
    """Strict JSON: infinities and NaN become strings."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(document), indent=1) + "\n"


def read_versioned_json(path: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InputError(f"{path} is not an {kind}")
    if document.get("version") not in range(1, newest + 1):
        raise InputError(f"{path} has format version {document.get('version')}; upgrade onnx-act to read it")
    return document
