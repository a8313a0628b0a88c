import subprocess
import sys
from functools import partial

import pytest
from helpers.slides import create_tissue_image, write_slide
from helpers.web import send_file, serve_http, serve_s3

import wsinorm
from wsinorm.io.readers.registry import open_slide

pytest.importorskip("torch")

#: The parent reads before and after its workers do, so that it has open connections when it forks.
PROGRAM = """
import sys
import torch
from wsinorm.torch import Patches

if __name__ == "__main__":
    start_method, local_path, *urls = sys.argv[1:]
    local_patches = Patches([local_path], progress=False)
    expected = [local_patches[index]["image"] for index in range(len(local_patches))] * len(urls)
    patches = Patches(urls, progress=False)
    loader = torch.utils.data.DataLoader(
        patches, batch_size=None, num_workers=2, multiprocessing_context=start_method, timeout=200
    )

    def read_in_parent():
        return (patches[index] for index in range(len(patches)))

    for items in (read_in_parent(), loader, read_in_parent()):
        assert all(torch.equal(item["image"], image) for item, image in zip(items, expected, strict=True))
    print(len(expected))
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_remote_slides_are_read_in_data_loader_workers(tmp_path, start_method):
    wsinorm.normalize_slide(write_slide(tmp_path / "source.tiff", create_tissue_image()), tmp_path / "a.zarr")
    slide = open_slide(tmp_path / "a.zarr")
    write_slide(tmp_path / "a.tiff", slide.read(slide.size.region).rgb)
    (tmp_path / "program.py").write_text(PROGRAM)
    with serve_http(partial(send_file, directory=tmp_path)) as url, serve_s3() as store:
        store.file_system.put(str(tmp_path / "a.zarr"), f"{store.bucket}/a.zarr", recursive=True)
        store.file_system.put(str(tmp_path / "a.tiff"), f"{store.bucket}/a.tiff")
        urls = [f"{root}/{name}" for root in (url, f"s3://{store.bucket}") for name in ("a.zarr", "a.tiff")]
        command = [sys.executable, "program.py", start_method, "a.tiff", *urls]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 2 * len(urls)
    assert "Unclosed" not in result.stderr
