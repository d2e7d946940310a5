# shellcheck shell=sh disable=SC2154  # the caller sets $node
# What runs on a worker, in its home folder. The text travels with each call.
# A job holds the lock for as long as it lives, so not even a reboot leaves a stale one.
job=jaxemb-job
mkdir -p $job

is_running() { ! flock --shared --nonblock $job/lock true; }

# install PYTHON SOURCE EXTRAS. The image's Python is too old and may lack venv, but it has pip.
install() {
  uv=jaxemb-uv/bin/uv
  [ -x $uv ] || python3 -m pip install --quiet --upgrade --target jaxemb-uv 'uv>=0.8' || return
  $uv venv --quiet --clear --seed --python "$1" jaxemb-env &&
    $uv pip install --quiet --python jaxemb-env/bin/python --refresh-package jaxemb \
      "jaxemb[$3] @ $2" &&
    report
}

# start COMMAND_LINE
start() {
  [ -x jaxemb-env/bin/jaxemb ] || { report && return 1; }
  exec 9>>$job/lock
  flock --wait 2 9 || { report && return 1; }
  rm -f $job/pid $job/status $job/stopped
  printf '%s\n' "$1" >$job/command
  printf '== %s: jaxemb %s\n' "$(date -u '+%F %T')" "$1" >>jaxemb.log
  # The outer shell outlives a shutdown's TERM and HUP, to record how jaxemb ended.
  # shellcheck disable=SC2016
  JAXEMB_COORDINATOR=auto setsid sh -c 'trap : TERM HUP; sh -c "$1"; echo $? >"$2"' sh \
    "echo \$\$ >$job/pid; exec jaxemb-env/bin/jaxemb $1" $job/status >>jaxemb.log 2>&1 </dev/null &
  exec 9>&-
  # Until then, the end of the connection could take the job with it.
  while [ ! -s $job/pid ] && is_running; do sleep 0.02; done
  report
}

# stop SECONDS [for-good]. With for-good, a supervisor does not start the job again.
stop() {
  if is_running; then
    [ ! "${2-}" ] || touch $job/stopped
    pid=$(cat $job/pid)
    kill -TERM "$pid"
    if ! flock --shared --wait "$1" $job/lock true; then
      echo "$node $(hostname): killing jaxemb, which has not saved and ended in $1 s." >&2
      kill -KILL "$pid"
      flock --shared --wait 60 $job/lock true || return
    fi
  fi
  report
}

# report [COMMAND_LINE]. With a command line, any other that is running makes the worker "busy".
# shellcheck disable=SC2120
report() {
  if is_running; then
    state=running
    [ ! -e $job/stopped ] || state=stopping
    [ $# = 0 ] || [ "$1" = "$(cat $job/command)" ] || state=busy
  elif [ ! -x jaxemb-env/bin/jaxemb ]; then
    state='not installed'
  elif [ -e $job/stopped ]; then
    state=stopped
  elif [ -s $job/status ]; then
    state="exited $(cat $job/status)"
  elif [ -e $job/command ]; then
    state=lost
  else
    state=idle
  fi
  echo "jaxemb: $node $(hostname) $state"
}

# logs LINES
logs() {
  [ ! -e jaxemb.log ] || tail -n "$1" jaxemb.log | sed "s/^/$node $(hostname): /"
}
