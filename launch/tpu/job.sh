# shellcheck shell=bash disable=SC2154  # tpu.sh sets the variables
# The actions on the code and the job, each a call to worker.sh on every worker.

workers() { each_node run_on "$@"; }

# The workers' reports, without whatever else a login prints.
# shellcheck disable=SC2120
reports() { workers report "$@" | sed -n 's/^jaxemb: //p' | sort | grep .; }

# One worker that is still running would never meet the others' new job.
require_no_job() {
  local found
  ! $dry_run || return 0
  found=$(reports) || fail "Not every worker of $tpu could be reached."
  ! grep -qE ' (running|stopping)$' <<<"$found" ||
    fail "A job is already running on $tpu. See 'status', or 'stop' it."
}

install() {
  local source=$1 python=${PYTHON:-3.12} file='' extras=tpu,gcs extra
  for extra in "${@:2}"; do
    [[ $extra =~ ^[a-z0-9][a-z0-9,-]*$ ]] || fail "'$extra' is not the name of an extra, such as wandb."
    extras+=,$extra
  done
  if [[ -d $source ]]; then
    [[ -d $source/jaxemb && -f $source/setup.cfg ]] || fail "$source is not a checkout of jaxemb."
    file=jaxemb.tar.gz
  elif [[ -f $source ]]; then
    file=$(basename "$source")
  fi
  require_no_job
  if ! $dry_run; then # keep a copy, so that a recreated TPU gets the same code
    rm -rf "$record/install" "$record/code"
    mkdir -p "$record/code"
    if [[ -d $source ]]; then
      COPYFILE_DISABLE=1 tar -czf "$record/code/$file" --exclude=__pycache__ -C "$source" \
        setup.cfg pyproject.toml README.md LICENSE configs jaxemb
    elif [[ $file ]]; then
      cp "$source" "$record/code/$file"
    fi
    quoted "$python" "$source" "$file" "$extras" >"$record/install"
  fi
  deliver "$python" "$source" "$file" "$extras"
}

# deliver PYTHON SOURCE FILE [EXTRAS] installs the record's copy FILE or, if that is empty, SOURCE.
deliver() {
  [[ ! $3 ]] || each_node copy_to "$record/code/$3" || return
  workers install "$1" "${3:+./}${3:-$2}" "${4:-tpu,gcs}"
}

start() {
  require_no_job
  workers start "$(quoted "$@")"
}

status() {
  local now
  if $dry_run; then
    workers report
    return
  fi
  now=$(condition)
  echo "$tpu is $now."
  [[ $now != ready ]] || reports
}

logs() {
  [[ ${1-20} =~ ^[0-9]+$ ]] || usage
  workers logs "${1-20}"
}

stop() {
  local now
  if ! $dry_run; then
    rm -f "$record/supervisor" # which ends it, even while it waits for a TPU
    now=$(condition) || return
    case $now in
      taken | failed | absent | ACCEPTED | WAITING_FOR_RESOURCES | PROVISIONING)
        say "No job is running: $tpu is $now."
        return
        ;;
    esac
  fi
  workers stop "$patience" for-good
}
