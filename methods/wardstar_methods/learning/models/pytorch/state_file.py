"""Read and rewrite a state_dict in safetensors without torch.

Tensors are handled as bytes, since numpy has no bfloat16.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from safetensors import SafetensorError, safe_open

from wardstar.errors import InvalidInputError
from wardstar_methods.learning.models.pytorch.signature import FixedTensors, ModelSignature
from wardstar_methods.learning.strategies.local_training import Vector

SIGNATURE_KEY, CARD_KEY = "wardstar.outline", "wardstar"
"""Keys in the safetensors metadata."""

_MAX_HEADER_BYTES = 100 << 20
_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?", "U8": "u1", "I8": "i1"}
_NUMPY_DTYPES |= {f"I{bits}": f"<i{bits // 8}" for bits in (16, 32, 64)}


class StateFile:
    """A custom model's safetensors file.

    The constructor raises InvalidInputError unless Wardstar packed or saved it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "numpy") as validated_file, path.open("rb") as file:
                self.metadata: dict[str, str] = validated_file.metadata() or {}
                # safetensors validates the offsets but does not expose them, so parse the header again.
                self._entries = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
                self._data_offset = file.tell()
            self._entries.pop("__metadata__", None)
            self.signature = signature = ModelSignature.model_validate_json(self.metadata[SIGNATURE_KEY])
            self._slices = dict(self._compute_slices())
            size = max(vector_slice.stop for vector_slice in self._slices.values())
            if size != signature.parameters + signature.buffers or not self._entries.keys() >= set(signature.fixed):
                raise ValueError
        except SafetensorError, KeyError, ValueError:
            problem = "is not a custom model that Wardstar packed or saved; name the `.py` file, and omit `source`"
            raise InvalidInputError.for_field("params.start_from", problem) from None

    def read_weights(self) -> Vector:
        """Return the trainable parameters and updated buffers as one float32 vector."""
        vector = np.empty(self.signature.parameters + self.signature.buffers, np.float32)
        for name, *_ in self.signature.moving:
            dtype_name = self._entries[name]["dtype"]
            values = self._read_bytes(name).view(_NUMPY_DTYPES[dtype_name])
            vector[self._slices[name]] = (
                (values.astype(np.uint32) << 16).view(np.float32) if dtype_name == "BF16" else values
            )
        return vector

    def read_fixed_tensors(self) -> FixedTensors:
        """Return the raw bytes of the frozen parameters and constant buffers, by name."""
        return {name: self._read_bytes(name) for name in self.signature.fixed}

    def serialize_with_weights(self, vector: Vector, card: str) -> bytes:
        """Return the file's contents with the weights `vector` and the JSON `card`.

        Fixed tensors are copied bit for bit.
        """
        metadata = {"format": "pt", SIGNATURE_KEY: self.metadata[SIGNATURE_KEY], CARD_KEY: card}
        header = json.dumps({"__metadata__": metadata, **self._entries}).encode()
        header += b" " * (-len(header) % 8)
        tensors = [
            _cast_for_storage(vector[self._slices[name]], entry["dtype"])
            if name in self._slices
            else self._read_bytes(name)
            for name, entry in sorted(self._entries.items(), key=lambda item: item[1]["data_offsets"])
        ]
        return b"".join([len(header).to_bytes(8, "little"), header, *(tensor.data for tensor in tensors)])

    def _compute_slices(self) -> Iterator[tuple[str, slice]]:
        end = 0
        for names in self.signature.moving:
            start, stop = (entry := self._entries[names[0]])["data_offsets"]
            vector_slice = slice(end, end := end + (stop - start) // np.dtype(_NUMPY_DTYPES[entry["dtype"]]).itemsize)
            yield from ((name, vector_slice) for name in names)

    def _read_bytes(self, name: str) -> NDArray[np.uint8]:
        start, stop = self._entries[name]["data_offsets"]
        return np.fromfile(self._path, np.uint8, stop - start, offset=self._data_offset + start)


def _cast_for_storage(values: Vector, dtype_name: str) -> NDArray[Any]:
    """Round `values` to the nearest values of the safetensors type `dtype_name`."""
    if dtype_name == "BF16":
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(_NUMPY_DTYPES[dtype_name])
    if dtype_name == "F16":
        values = np.clip(values, -65504, 65504)
    return (values if dtype_name.startswith("F") else np.rint(values)).astype(_NUMPY_DTYPES[dtype_name], copy=False)
