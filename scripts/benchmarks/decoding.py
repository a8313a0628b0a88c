"""Only decode every tile of a JPEG 2000 SVS file or a JPEG DICOM directory, on all cores: decoding.py SLIDE."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The whole process is timed, so each format imports only its own libraries.


def read_dicom_tiles(directory):
    """Return the compressed level-0 tiles, and their decoder."""
    import pydicom
    import simplejpeg

    level = pydicom.dcmread(max(directory.iterdir(), key=os.path.getsize))
    frames = pydicom.encaps.generate_frames(level.PixelData, number_of_frames=int(level.NumberOfFrames))
    return list(frames), simplejpeg.decode_jpeg


def read_svs_tiles(path):
    """Return the compressed level-0 tiles, and their decoder."""
    import imagecodecs
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        segments = tiff.filehandle.read_segments(tiff.pages.first.dataoffsets, tiff.pages.first.databytecounts)
        return [data for data, _ in segments], imagecodecs.jpeg2k_decode


def main(slide_path):
    tiles, decode = read_dicom_tiles(slide_path) if slide_path.is_dir() else read_svs_tiles(slide_path)
    thread_count = os.process_cpu_count()

    def decode_shard(shard_index):
        for tile in tiles[shard_index::thread_count]:
            decode(tile)

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(decode_shard, range(thread_count)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
