#!/bin/bash
# Normalize a cohort as a job array. Each task processes a fixed shard, and all write to one directory:
#
#   sbatch --array=1-20 pipelines/slurm/array.sbatch --manifest slides.csv -o normalized --reference reference.json
#
# The arguments are those of `wsinorm normalize`. Submit the same command again to resume.
#SBATCH --job-name=wsinorm
#SBATCH --output=wsinorm-%A-%a.log
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

shard=$((${SLURM_ARRAY_TASK_ID:?submit this with --array=1-N} - SLURM_ARRAY_TASK_MIN + 1))
exec wsinorm normalize --part "$shard/$SLURM_ARRAY_TASK_COUNT" --workers "$SLURM_CPUS_PER_TASK" "$@"
