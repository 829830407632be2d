#!/bin/bash
# Submit from the repository's root, with the environment active:  sbatch scripts/slurm.sh
#SBATCH --job-name=fxpils
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=01:00:00
#SBATCH --requeue
# For GPUs, one a rank:
##SBATCH --gpus-per-task=1

set -eu
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"

# How srun introduces the ranks to each other. Open MPI 5 speaks PMIx alone.
case "$(mpirun --version)" in
    *"Open MPI"*) interface=pmix ;;
    *) interface=pmi2 ;;
esac

# At the time limit Slurm sends SIGTERM, and the run saves itself. Submitting the job again goes on
# from there. The batch is fixed, so the next job may have another number of ranks.
srun --mpi="${SLURM_MPI_TYPE:-$interface}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    python scripts/stokes.py --steps 20000 --batch 128 --out runs/stokes-cluster --resume "$@"
