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

# The arguments as one line that any POSIX shell reads back unchanged.
quoted() {
  local word line=
  for word in "$@"; do
    [[ $word =~ ^[A-Za-z0-9_./:=@,+-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    line+="${line:+ }$word"
  done
  printf '%s\n' "$line"
}

# Become the command, or in a dry run print it.
launch() {
  if $dry_run; then quoted "$@"; else exec "$@"; fi
}
