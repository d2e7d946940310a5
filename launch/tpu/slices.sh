# shellcheck shell=bash disable=SC2154  # tpu.sh sets the variables
# The TPU as Google Cloud sees it: creating, finding, reaching and deleting its slices.
# `supervise` calls these where `set -e` is off, so each passes its failures on itself.

# tpus GROUP VERB [ARGUMENT...]
tpus() {
  set -- compute tpus "$1" "$2" "--zone=$zone" "${@:3}"
  [[ $4 != create ]] || set -- alpha "$@" # only that track has --autocheckpoint-enabled
  set -- gcloud "$@"
  if $dry_run; then quoted "$@"; else "$@"; fi
}

# "NAME STATE" for the TPU, or for each slice of the queued resource of that name.
list_nodes() {
  $dry_run || tpus tpu-vm list '--format=value(name.basename(),state,queuedResource.basename())' |
    awk -F '\t' -v name="${tpu#*@}" '$1 == name || $3 == name { print $1, ($2 ? $2 : "UNKNOWN") }'
}

# "STATE WHO_CAUSED_IT" for the queued resource, if there is one.
list_request() {
  $dry_run ||
    tpus queued-resources list '--format=value(name.basename(),state.state,state.stateInitiator)' |
    awk -v name="${tpu#*@}" '$1 == name { print $2, $3 }'
}

# One of: ready, taken, failed, absent, or else the states that it is passing through.
condition() {
  local request states
  request=$(list_request) || return
  states=$(list_nodes | cut -d ' ' -f 2 | sort -u | paste -s -d , -) || return
  case $request:$states in
    : | "SUSPENDED USER":*) echo absent ;;
    FAILED*) echo failed ;;
    SUSPENDED*) echo taken ;;
    :READY | ACTIVE*:READY) echo ready ;;
    :*PREEMPTED* | :*TERMINATED* | ACTIVE*PREEMPTED* | ACTIVE*TERMINATED*) echo taken ;;
    :* | ACTIVE*:?*) echo "$states" ;;
    *) echo "${request% *}" ;;
  esac
}

# each_node FUNCTION [ARGUMENT...] calls FUNCTION NODE ARGUMENT... for all slices at once.
each_node() {
  local node nodes user='' pids='' pid failure=0
  [[ $tpu != *@* ]] || user=${tpu%@*}@
  nodes=$(list_nodes | cut -d ' ' -f 1) || nodes='' # then try the name, and let gcloud explain
  if [[ $nodes != *$'\n'* ]]; then # in the foreground, where gcloud can ask for a passphrase
    "$1" "$user${nodes:-${tpu#*@}}" "${@:2}"
    return
  fi
  for node in $nodes; do
    "$1" "$user$node" "${@:2}" &
    pids+=" $!"
  done
  for pid in $pids; do wait "$pid" || failure=$?; done
  return "$failure"
}

# Without the two options, ssh can wait for hours on a host that has vanished.
# shellcheck disable=SC2086  # the user's flags are several words
run_on() {
  tpus tpu-vm ssh "$1" --worker=all ${JAXEMB_GCLOUD_SSH_FLAGS-} --ssh-flag=-oConnectTimeout=20 \
    --ssh-flag=-oServerAliveInterval=20 \
    "--command=$(quoted "node=${1#*@}" && remote_call tpu/worker.sh "${@:2}")"
}

# shellcheck disable=SC2086
copy_to() { tpus tpu-vm scp "$2" "$1:" --worker=all ${JAXEMB_GCLOUD_SSH_FLAGS-}; }

# The image that Google recommends for JAX.
runtime_for() {
  case $1 in
    v[234]-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    *) fail "'$1' is not a type such as v4-32 or v5e-8. For another, give --runtime=VERSION." ;;
  esac
}

# Ask for the TPU, in place of what is left of one that was taken.
request() {
  local type=${1/#v5e-/v5litepod-} queued=false slices=1 runtime='' word now
  # Without the second flag, maintenance ends a job with no signal, and so with no save.
  local flags=("--accelerator-type=$type" --autocheckpoint-enabled)
  case $type in
    7x* | v7x* | tpu7x*)
      fail "Cloud TPU's API, which this script uses, cannot make a TPU 7x. Make it with GKE, and" \
        "see 'Other schedulers' in docs/train/launching.md."
      ;;
  esac
  for word in "${@:2}"; do
    case $word in
      --queued) queued=true ;;
      --autocheckpoint-enabled) ;;
      --no-autocheckpoint-enabled) unset 'flags[1]' ;;
      --spot) queued=true flags+=(--spot) ;;
      --slices*) slices=${word#--slices=} ;;
      --runtime=* | --runtime-version=* | --version=*) runtime=${word#*=} ;;
      --project | --project=*) fail "Set CLOUDSDK_CORE_PROJECT, so that every action sees it." ;;
      *) flags+=("$word") ;;
    esac
  done
  [[ $slices =~ ^[1-9][0-9]*$ ]] || fail "--slices=N takes a number from 1 up."
  [[ $runtime ]] || runtime=$(runtime_for "$type") || return

  now=$(condition) || return
  case $now in taken | failed | absent) remove || return ;; *) fail "$tpu exists already." ;; esac
  if [[ $slices != 1 ]]; then
    tpus queued-resources create "$tpu" "--node-count=$slices" "--runtime-version=$runtime" "${flags[@]}"
  elif $queued; then
    tpus queued-resources create "$tpu" "--node-id=$tpu" "--runtime-version=$runtime" "${flags[@]}"
  else
    tpus tpu-vm create "$tpu" "--version=$runtime" "${flags[@]}"
  fi
}

create() {
  local now last=''
  request "$@"
  ! $dry_run || return 0
  mkdir -p "$record"
  quoted "$@" >"$record/create"
  until now=$(condition) || now=unknown; [[ $now == ready ]]; do
    case $now in taken | failed | absent) fail "$tpu did not become ready: it is $now." ;; esac
    [[ $now == "$last" ]] || say "$tpu is $now. Ctrl-C leaves it in the queue."
    last=$now
    sleep "$poll"
  done
  say "$tpu is ready."
}

# Delete whatever there is of the TPU.
remove() {
  local request nodes
  request=$(list_request) && nodes=$(list_nodes) || return
  if [[ $request ]]; then
    tpus queued-resources delete "${tpu#*@}" --force --quiet
  elif [[ $nodes ]]; then
    tpus tpu-vm delete "${tpu#*@}" --quiet
  fi
}

delete() {
  local now
  if $dry_run; then # which of the two applies takes a question to Google Cloud
    tpus queued-resources delete "$tpu" --force --quiet
    tpus tpu-vm delete "$tpu" --quiet
    return
  fi
  now=$(condition)
  [[ $now != absent ]] || say "There is no TPU named $tpu in $zone."
  stop || say "The job could not be stopped. Deleting all the same."
  remove
  rm -rf "$record"
}
