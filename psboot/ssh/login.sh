# Starts psboot on the login node, in a login shell. It comes on descriptor 3, before its arguments.
# Each line that begins with "psboot cannot start" becomes a message on the laptop.
for name in version folder python wheel_bytes; do IFS= read -r -d '' -u 3 "psboot_$name"; done
fail() { printf '\npsboot cannot start: %s\n' "$1"; exit 2; }
printf '\npsboot has logged in\n'

cd 2>/dev/null
CDPATH='' builtin cd -- "${psboot_folder/#\~/$HOME}" >/dev/null 2>&1 || fail folder
psboot_python=${psboot_python/#\~/$HOME}

if [[ -z $psboot_wheel_bytes ]]; then
  [[ -z $psboot_python && -e .venv/bin/python ]] && psboot_python=.venv/bin/python
  psboot_python=$(type -P "${psboot_python:-python3}") || fail python
  [[ $psboot_python == /* ]] || psboot_python=$PWD/$psboot_python
  printf '\npsboot tries %s\n' "$psboot_python"
  exec "$psboot_python" -m psboot --role ssh "$psboot_version" <&3 3<&-
fi

# `psboot install` brings psboot along, as a wheel that Python can import from.
is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }
if [[ -z $psboot_python ]]; then
  for psboot_python in python3 python3.{13,12,11,10} "$(uv python find '>=3.10' 2>/dev/null)"; do
    is_new_enough "$psboot_python" && break
  done
fi
is_new_enough "$psboot_python" || fail old_python
scratch=$(mktemp -d -t psboot-XXXXXXXX) || fail disk
trap 'rm -rf "$scratch"' EXIT
wheel=$scratch/psboot-$psboot_version-py3-none-any.whl
head -c "$psboot_wheel_bytes" <&3 >"$wheel" || fail disk
"$psboot_python" -I -c 'import sys; sys.path.insert(0, sys.argv[1])
from psboot.ssh.installer import main; main(*sys.argv[1:])' "$wheel" "$psboot_version" <&3 3<&-
