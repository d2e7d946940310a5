# shellcheck shell=bash
# What the launch scripts share. Each takes --dry-run first, then its own arguments.

dry_run=false
if [[ ${1-} == --dry-run ]]; then
  dry_run=true
  shift
fi

# Print the calling script's opening comment, and fail.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

say() { printf '%s\n' "$*" >&2; }

fail() {
  say "Error: $*"
  exit 1
}

# The arguments as one line that any POSIX shell reads back unchanged.
quoted() {
  # Through variables, since bash 3.2 reads quotes inside ${//} in its own way.
  local word line='' mark="'" escaped="'\\''"
  for word in "$@"; do
    [[ $word =~ ^[A-Za-z0-9_./:=@,+-]+$ ]] || word=$mark${word//$mark/$escaped}$mark
    line+="${line:+ }$word"
  done
  printf '%s\n' "$line"
}

# Become the command, or in a dry run print it.
launch() {
  if $dry_run; then quoted "$@"; else exec "$@"; fi
}

# Text for another machine's shell: the functions of a file in this folder, and a call to one.
remote_call() {
  sed '/^ *#/d; /^$/d' "$(dirname "$0")/$1"
  shift
  quoted "$@"
}
