# shellcheck shell=sh
# The batch script. Slurm sends it USR1 ahead of the time limit, and TERM when it ends the job.

# job PLATFORMS MAX_REQUEUES COMMAND [ARGUMENT...]
job() {
  export JAX_PLATFORMS="$1"
  max_requeues=$2 began=$(date +%s) warned='' ended=''
  shift 2
  JAXEMB_COORDINATOR=$(scontrol show hostnames | head -n 1):$((20000 + SLURM_JOB_ID % 10000))
  export JAXEMB_COORDINATOR
  trap on_warning USR1
  trap on_end TERM

  # A task that has exited 143 must not bring down one that is still saving.
  # shellcheck disable=SC2016  # these expand in each task
  SLURM_KILL_BAD_EXIT=0 srun sh -c \
    'JAXEMB_NUM_PROCESSES=$SLURM_NTASKS JAXEMB_PROCESS_ID=$SLURM_PROCID exec jaxemb "$@"' sh "$@" &
  step=$!
  # A trapped signal ends `wait` early.
  while signalled=''; wait "$step"; status=$?; [ "$signalled" ]; do :; done

  if [ "$status" = 143 ] && [ "$warned" ] && [ ! "$ended" ]; then
    # Slurm looks at the clock every 30 s. Warned at its first look, every attempt would be.
    if [ $((warned - began)) -le 32 ]; then
      echo "Not requeued: the time limit leaves no time to work. Raise it, or lower JAXEMB_LEAD_TIME."
    else
      requeue
    fi
  fi
  exit "$status"
}

on_warning() {
  signalled=yes warned=$(date +%s)
  echo "The time limit is near: telling jaxemb to save."
  scancel --signal=TERM "$SLURM_JOB_ID"
}

# After scancel the job stays ended. If the save outlasted the limit, an earlier one will do.
on_end() {
  signalled=yes
  [ ! "$ended" ] || return 0
  ended=yes
  if [ "$(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%r)" = TimeLimit ]; then
    echo "jaxemb had not stopped by the time limit. Raise JAXEMB_LEAD_TIME."
    requeue
  fi
}

requeue() {
  if [ "${SLURM_RESTART_COUNT:-0}" -ge "$max_requeues" ]; then
    echo "Not requeued: the job has restarted $max_requeues times (JAXEMB_MAX_REQUEUES)."
  else
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
  fi
}
