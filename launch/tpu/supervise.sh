# shellcheck shell=bash disable=SC2154  # tpu.sh sets the variables
# See a job through: look at the TPU and its workers, take one step, sleep, and look again.

supervise() {
  local line now last='' started=false began=$SECONDS setbacks=0 may_create=true
  line=$(quoted "$@")
  if $dry_run; then
    workers start "$line"
    return
  fi
  lock
  while is_wanted; do
    now=$(condition) || now=unknown
    case $now in
      ready) may_create=false && tend ;;
      absent) if $may_create; then recreate; else fail "$tpu was deleted."; fi ;;
      taken) recreate ;;
      failed) setback "Google Cloud could not provide $tpu." && recreate ;;
      *) note "Waiting: $tpu is $now." ;;
    esac
    sleep "$poll"
  done
  finish 143 "The job was stopped."
}

# Two supervisors would each delete the TPU that the other has just asked for.
lock() {
  local other
  if other=$(cat "$record/supervisor" 2>/dev/null) && [[ $other != "$$" ]]; then
    [[ $(ps -ww -o args= -p "$other") != *" $tpu $zone supervise "* ]] ||
      fail "Process $other is already supervising $tpu."
  fi
  mkdir -p "$record"
  echo $$ >"$record/supervisor"
}

# `stop` and `delete` remove the lock.
is_wanted() { [[ $(cat "$record/supervisor" 2>/dev/null) == "$$" ]]; }

note() {
  [[ $1 == "$last" ]] || say "$(date '+%F %T') $1"
  last=$1
}

finish() {
  note "$2"
  [[ ! -d $record ]] || say "A TPU costs money until it is deleted: $0 $tpu $zone delete"
  exit "$1"
}

# Something that may pass is tried again, but not for ever.
setback() {
  setbacks=$((setbacks + 1)) last=''
  note "$1"
  [[ $setbacks -lt 5 ]] || finish 1 "Giving up after $setbacks setbacks."
}

recreate() {
  [[ -f $record/create ]] || fail "$tpu is $now, and 'create' on this machine did not make it."
  note "Creating $tpu again: it is $now."
  started=false may_create=true
  if ! remove; then
    setback "What is left of $tpu could not be deleted."
  elif ! is_wanted; then # deleting takes minutes
    return 0
  elif (eval "request $(<"$record/create")"); then
    may_create=false
  else
    setback "$tpu could not be created."
  fi
}

any() { grep -qE " ($1)\$" <<<"$found"; }
all() { ! grep -qvE " ($1)\$" <<<"$found"; }

# One step for a TPU that is ready.
tend() {
  local found
  if ! found=$(reports "$line" 2>"$record/errors"); then
    note "Waiting: not every worker answers. See $record/errors."
  elif any busy; then
    fail "Another job is running on $tpu. See 'status', or 'stop' it."
  elif any stopping || { $started && any stopped; }; then
    finish 143 "The job was stopped."
  elif ! $started && ! all running; then
    restart
  elif all 'exited 0'; then
    finish 0 "The job has finished."
  elif all 'running|exited 0'; then
    started=true
    note "The job is running."
    [[ $((SECONDS - began)) -lt 3600 ]] || setbacks=0
  # When one host goes the others may fail in any way, so this comes before the failures.
  elif any 'exited (129|143)|lost|idle|not installed'; then
    note "The job was interrupted."
    restart
  elif any 'exited ([1-9][0-9]?|1[01][0-9]|12[0-8])'; then
    workers stop "$patience" >/dev/null || true
    workers logs 10 >&2 || true
    finish 1 "The job failed:"$'\n'"$found"
  else
    setback "The job was killed by a signal:"$'\n'"$found"
    restart
  fi
}

restart() {
  started=false began=$SECONDS
  if any running && ! workers stop "$patience" >/dev/null; then
    setback "Not every worker could be stopped."
  elif any 'not installed' && ! reinstall; then
    setback "The install failed."
  elif ! is_wanted; then
    return 0
  elif workers start "$line" >/dev/null; then
    started=true
    note "Started: jaxemb $line"
  else
    setback "Not every worker started."
  fi
}

reinstall() {
  [[ -f $record/install ]] || fail "jaxemb is not installed on $tpu. Run 'install' first."
  note "Installing."
  eval "deliver $(<"$record/install")" >/dev/null
}
