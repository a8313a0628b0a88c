"""The recipes in pipelines/ and docker/. Containers' commands run as plain processes, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml
from helpers.slides import create_tissue_image, get_file_stamps, have_same_pixels, wait_until, write_slide

import wsinorm

ROOT = Path(__file__).parents[1]
NAMES = ["a", "b $(x) 'c'", "d"]
# Without a host, a worker listens on every interface.
ON_LOOPBACK = ["--host", "127.0.0.1"]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    for seed, name in enumerate(NAMES):
        write_slide(tmp_path / f"slides/{name}.tiff", create_tissue_image(seed=seed))
    return tmp_path / "slides"


def run_checked(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextmanager
def run_in_background(command, cwd, **variables):
    with subprocess.Popen(command, cwd=cwd, env=ENVIRONMENT | variables, start_new_session=True) as process:
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_normalized(slides, out, format="zarr", **options):
    for expected in wsinorm.normalize_cohort([slides], slides.parent / "expected", format=format, **options):
        output = out / Path(expected.output).name
        assert have_same_pixels(output, expected.output)
        assert wsinorm.verify(output).fault is None


def create_command_translator(directory):
    """A function that gives a container's command this machine's paths and ports."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"8786": str(first.getsockname()[1]), "8787": str(second.getsockname()[1])}
    paths = {name: f"{directory}{name}" for name in ("/slides", "/normalized")}
    localize = ports | paths | {"0.0.0.0": "127.0.0.1", "//scheduler": "//127.0.0.1", "$(DASK_WORKER_NAME)": "one"}
    pattern = re.compile("|".join(map(re.escape, localize)))

    def translate_command(words):
        words = (re.sub(r"\$\{\w+:-(\w+)\}", r"\1", word) for word in words)
        return [pattern.sub(lambda match: localize[match[0]], word) for word in words]

    return translate_command


@pytest.mark.slow
@pytest.mark.parametrize("format", ["zarr", "tiff"])
def test_snakemake_workflow(slides, tmp_path, format):
    pytest.importorskip("snakemake")
    reference = write_slide(tmp_path / "my reference.tiff", create_tissue_image(strength=1.2))
    settings = ["slides=slides", "suffix=tiff", f"reference={reference}", f"format={format}"]
    command = ["snakemake", "-s", ROOT / "pipelines/snakemake/Snakefile", "--cores", "1", "--config", *settings]
    run_checked(*command, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert_normalized(slides, tmp_path / "normalized", format, reference=reference)
    assert "3 outputs" in (tmp_path / "normalized/report.html").read_text()


def test_array_script_gives_each_task_its_shard(slides, tmp_path):
    script, done = ROOT / "pipelines/slurm/array.sbatch", []
    array = {"SLURM_ARRAY_TASK_MIN": "0", "SLURM_ARRAY_TASK_COUNT": "2", "SLURM_CPUS_PER_TASK": "1"}
    for task in "01":
        lines = run_checked(
            "bash", script, slides, "-o", "out", "--json", cwd=tmp_path, SLURM_ARRAY_TASK_ID=task, **array
        )
        done.append([Path(json.loads(line)["input"]).stem for line in lines.stdout.splitlines()])
    assert sorted(done[0] + done[1]) == NAMES
    assert all(done)
    assert_normalized(slides, tmp_path / "out")


needs_slurm = pytest.mark.skipif(not os.environ.get("WSINORM_SLURM"), reason="run it under scripts/with-slurm")


@needs_slurm
def test_job_array_on_slurm(slides, tmp_path):
    command = ["sbatch", "--wait", "--array=1-2", "--cpus-per-task=1", ROOT / "pipelines/slurm/array.sbatch"]
    run_checked(*command, slides, "-o", "out", cwd=tmp_path)
    assert (tmp_path / "out/summary.csv").read_text().count(",done,") == 3
    written = get_file_stamps(tmp_path / "out/a.zarr")
    run_checked(*command, slides, "-o", "out", cwd=tmp_path)
    assert get_file_stamps(tmp_path / "out/a.zarr") == written
    assert_normalized(slides, tmp_path / "out")


@needs_slurm
def test_jobqueue_on_slurm(slides, tmp_path):
    small = ["--jobs", "2", "--cores", "1", "--wait", "200", "--interface", "lo", "--dashboard", "127.0.0.1:0"]
    done = run_checked("python", ROOT / "pipelines/slurm/jobqueue.py", slides, "-o", "out", *small, cwd=tmp_path)
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert any("tls://127.0.0.1" in log.read_text() for log in tmp_path.glob("slurm-*.out"))
    assert_normalized(slides, tmp_path / "out")
    assert not list(tmp_path.glob(".dask-jobqueue*")), "the run's keys are left behind"
    wait_until(lambda: not run_checked("squeue", "--noheader", cwd=tmp_path).stdout)


@pytest.mark.slow
def test_compose_files_commands(slides, tmp_path):
    services, localize = (
        yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"],
        create_command_translator(tmp_path),
    )
    [entrypoint] = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)
    commands = {
        name: localize(it.get("entrypoint", json.loads(entrypoint)) + it["command"]) for name, it in services.items()
    }
    healthy = localize(services["scheduler"]["healthcheck"]["test"][1:])
    with ExitStack() as stack:
        stack.enter_context(run_in_background(commands["scheduler"], tmp_path))
        wait_until(lambda: subprocess.run(healthy, env=ENVIRONMENT, capture_output=True).returncode == 0)
        stack.enter_context(run_in_background(commands["worker"] + ON_LOOPBACK, tmp_path))
        [address] = re.findall(r"Dashboard: (\S+)", run_checked(*commands["job"], cwd=tmp_path).stderr)
        with urlopen(f"{address}.json", timeout=60) as response:
            assert [entry["run"]["done"] for entry in json.load(response)] == [3]
    assert_normalized(slides, tmp_path / "normalized")
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service.get("ports", []))


@pytest.mark.slow
def test_kubernetes_jobs_commands(slides, tmp_path):
    spec = next(yaml.safe_load_all((ROOT / "pipelines/kubernetes/job.yaml").read_text()))["spec"]
    pods, localize = spec["cluster"]["spec"] | {"job": spec["job"]}, create_command_translator(tmp_path)
    commands = {name: localize(pod["spec"]["containers"][0]["command"]) for name, pod in pods.items()}
    [address] = localize(["tcp://scheduler:8786"])
    with (
        run_in_background(commands["scheduler"], tmp_path),
        run_in_background(commands["worker"] + ON_LOOPBACK, tmp_path, DASK_SCHEDULER_ADDRESS=address),
    ):
        run_checked(*commands["job"], cwd=tmp_path, DASK_SCHEDULER_ADDRESS=address)
    assert_normalized(slides, tmp_path / "normalized")


def test_images_and_citation_have_this_version():
    for name in ("docker/Dockerfile", "docker/compose.yaml", "pipelines/kubernetes/job.yaml"):
        assert set(re.findall(r"wsinorm:(\d\S*)", (ROOT / name).read_text())) == {wsinorm.__version__}
    assert f"\nversion: {wsinorm.__version__}\n" in (ROOT / "CITATION.cff").read_text()
