"""Many processes: the hosts of a training run, its devices, and workers for everything else."""
