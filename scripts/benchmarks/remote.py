"""Compare a slide on an HTTP server with 30 ms latency against the same slide on local disk: remote.py SLIDE."""

import sys
import tempfile
from pathlib import Path

from timing import WSINORM_COMMAND, measure_command, measure_interleaved, print_measurements

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from helpers.web import serve_directory


def main(slide_path):
    with tempfile.TemporaryDirectory() as directory, serve_directory(slide_path.parent, latency=0.03) as server:
        url = f"{server.url}/{slide_path.name}"
        measure_command([*WSINORM_COMMAND, "fit", url, "-o", f"{directory}/profile.json"])
        fetched_fraction = server.bytes / slide_path.stat().st_size
        print(f"The fit fetched {fetched_fraction:.1%} of the file in {server.requests} requests")

        output_path = f"{directory}/out.svs"
        commands = {
            "disk": [*WSINORM_COMMAND, "normalize", slide_path, "-o", output_path],
            "server": [*WSINORM_COMMAND, "normalize", url, "-o", output_path],
        }
        measurements = measure_interleaved(commands, [output_path, f"{output_path}.wsinorm.json"], round_count=2)
        print_measurements("To SVS", measurements, baseline="disk")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
