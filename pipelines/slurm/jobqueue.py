"""Normalize a cohort on Dask workers that run as Slurm jobs. Needs dask-jobqueue and cryptography.

This process coordinates the run and hosts the scheduler, so keep it running: in tmux, or as a separate small job.
"""

import argparse
import math
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

import wsinorm

THREADS_PER_PROCESS = 4
MEMORY_GIB_PER_CORE = 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="slides, or directories of them")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="a directory that is shared by all nodes")
    parser.add_argument("--manifest", metavar="CSV")
    parser.add_argument("--reference")
    parser.add_argument("--format", choices=["zarr", "tiff"])
    parser.add_argument("--jobs", type=int, default=8, help="Slurm jobs to submit (default: %(default)s)")
    parser.add_argument("--cores", type=int, default=4, help="cores per job (default: %(default)s)")
    parser.add_argument("--walltime", default="04:00:00", help="time limit per job (default: %(default)s)")
    parser.add_argument("--partition")
    parser.add_argument("--interface", help="the network interface between nodes, such as ib0")
    parser.add_argument("--wait", type=float, default=86400, help="seconds to wait in the queue (default: a day)")
    parser.add_argument("--dashboard", default="127.0.0.1:8787", metavar="HOST:PORT", help="(default: %(default)s)")
    return parser.parse_args()


def main():
    args = parse_arguments()
    cluster = SLURMCluster(
        job_name="wsinorm",
        queue=args.partition,
        cores=args.cores,
        processes=math.ceil(args.cores / THREADS_PER_PROCESS),
        memory=f"{MEMORY_GIB_PER_CORE * args.cores}GiB",
        walltime=args.walltime,
        interface=args.interface,
        # Anyone who can connect to the scheduler can run code as you, so it requires TLS with temporary keys.
        security=True,
        shared_temp_directory=".",
        scheduler_options={"dashboard_address": args.dashboard},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster):
        cluster.scale(jobs=args.jobs)
        outcomes = wsinorm.normalize_cohort(
            args.inputs,
            args.output,
            args.reference,
            manifest=args.manifest,
            format=args.format,
            wait=args.wait,
            progress=True,
        )
    has_failures = any(outcome.status == "failed" for outcome in outcomes)
    return 1 if has_failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except wsinorm.WsinormError as error:
        sys.exit(f"wsinorm: {error}")
