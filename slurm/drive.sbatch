#!/bin/bash
# Drives a long sweep from a small job, where a login node would not let a process live that long.
#
#   sbatch --partition=cpu slurm/drive.sbatch OUT +sweep=all cluster=slurm cluster.partition=gpu
#   sbatch --partition=cpu slurm/drive.sbatch OUT        # resumes the sweep in OUT
#
# Submit it with Shardsweep's environment active, or set PYTHON to that environment's interpreter.
# Before its own time limit it requeues itself, and then re-attaches; the sweep's jobs go on meanwhile.
# They also outlive a scancel of this job: `python -m pipeline cancel OUT` ends both.
#
#SBATCH --job-name=shardsweep-driver
#SBATCH --output=shardsweep-driver-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -u
if [[ $# == 0 || $1 == *=* ]]; then
  echo "usage: sbatch drive.sbatch OUT [KEY=VALUE ...]" >&2
  exit 2
fi
out=$1
shift
restarted=${SLURM_RESTART_COUNT:-0}

if ((restarted)) && [[ -e $out/cancelled ]]; then
  echo "The sweep was cancelled while this job waited."
  exit 4
elif [[ $# == 0 ]] || { ((restarted)) && [[ -e $out/sweep.json ]]; }; then
  arguments=(resume "$out")
else
  arguments=("$@" "out=$out")
fi

"${PYTHON:-python}" -m pipeline "${arguments[@]}" &
driver=$!
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill "$driver"' TERM
# A trapped signal ends `wait` early.
while wait "$driver"; status=$?; kill -0 "$driver" 2>/dev/null; do :; done
exit "$status"
