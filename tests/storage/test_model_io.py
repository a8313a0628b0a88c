import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from wsinorm import WsinormError
from wsinorm.io import model_io
from wsinorm.io.model_io import ModelFile

WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3).T
MODEL = ModelFile("example", {"classes": {10: "é", 9: "b"}, "mpp": 0.5}, {"weights": WEIGHTS, "step": np.array(3)})
DATA = model_io.encode_model(MODEL)


def test_model_round_trips_as_plain_safetensors(tmp_path):
    model_io.save_model(MODEL, tmp_path / "a b.model")
    loaded = model_io.load_model(tmp_path / "a b.model", "other", "example")
    assert loaded.header == {"classes": {"10": "é", "9": "b"}, "mpp": 0.5}
    assert loaded.arrays["weights"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert safetensors.numpy.load_file(tmp_path / "a b.model")["step"] == 3


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(DATA) - 1), st.integers(1, 255), st.booleans())
def test_corrupt_file_raises_or_decodes_unchanged(position, bit_mask, is_truncated):
    damaged = bytearray(DATA)
    damaged[position] ^= bit_mask
    try:
        loaded = model_io.decode_model(DATA[:position] if is_truncated else bytes(damaged), "example")
    except WsinormError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert model_io.encode_model(loaded) == DATA


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (pickle.dumps({"weights": [1]}), "not a wsinorm model"),
        (safetensors.numpy.save({"weights": np.zeros(1)}), "another program's"),
        (safetensors.numpy.save({"weights": np.zeros(1)}, {"wsinorm": json.dumps({"version": 2})}), "Upgrade"),
        (model_io.encode_model(MODEL._replace(kind="classifier")), "kind is 'classifier'"),
    ],
)
def test_other_file_raises_with_its_cause(tmp_path, data, expected_message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(WsinormError, match=f"m: .*{expected_message}"):
        model_io.load_model(tmp_path / "m", "example")
