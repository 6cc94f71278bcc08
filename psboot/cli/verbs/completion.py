"""`psboot completion`: prints a tab-completion script for bash or zsh."""

import importlib
from collections.abc import Mapping

from psboot.base.errors import Refused
from psboot.cli.names import VERBS
from psboot.cli.verbs.list import STATES
from psboot.cli.verbs.verb import COMMON_FLAGS, Verb
from psboot.launcher.checking.build_settings import CHOICES
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.run_options import Options

# A function for both bash and zsh. It prints the completions of its last argument, one a line.
_CANDIDATES = r"""
_psboot_candidates() {
  local verb=$1 word= before= base= runs= choices= folder=$PWD each file
  for each in "$@"; do
    [[ $word == -- ]] && return 1
    [[ $each == = ]] && continue
    before=$word word=$each
    case $before in --base[-_]folder) base=$word ;; esac
    case $word in --base[-_]folder=*) base=${word#*=} ;; esac
  done
  [[ $each == = ]] && before=$word word=
  case $before in
@VALUES@
    --run[-_]name | --after) runs=1 ;;
    *)
      case $verb in
@VERBS@
        *) choices='@FLAGS@'; [[ $# == 1 ]] && choices="@NAMES@ $choices" ;;
      esac
      [[ $word == -* ]] && runs=
      [[ $word == -* || $# == 1 || $verb == completion ]] || choices= ;;
  esac
  [[ -n $choices ]] && echo "$choices" | tr ' ' '\n'
  if [[ -n $runs ]]; then
    for file in ./psboot.flags "${XDG_CONFIG_HOME:-$HOME/.config}/psboot/flags"; do
      [[ -z $base && -r $file ]] && base=$(sed -n 's/^--base[-_]folder[= ] *//p' "$file" | tr -d '\r"' | tail -n 1)
    done
    [[ $base == '~'* ]] && base=$HOME${base#?}
    while [[ -z $base && -n $folder && ! -e $folder/runs ]]; do folder=${folder%/*}; done
    find -L "${base:-$folder/runs}" -mindepth 2 -maxdepth 2 -name meta 2>/dev/null | sed 's|/meta$||; s|.*/||'
  fi
  [[ -n $choices$runs ]]
}
"""
_SHELLS = {
    "bash": r"""
_psboot() {
  local typed=${COMP_WORDS[COMP_CWORD]#=} candidate
  COMPREPLY=()
  while IFS= read -r candidate; do
    [[ $candidate == "$typed"* ]] && COMPREPLY+=("$(printf %q "$candidate")")
  done < <(_psboot_candidates "${COMP_WORDS[@]:1:COMP_CWORD}")
}
complete -o default -F _psboot psboot
""",
    "zsh": r"""
_psboot() {
  local found
  if found=$(_psboot_candidates "${(@)words[2,CURRENT]}"); then compadd -- "${(@f)found}"; else _files; fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i; }
compdef _psboot psboot
""",
}


def _flags(options: Mapping[str, Option]) -> str:
    names = (
        f"no{n}" if option.default is True else n for n, option in options.items() if n != "role"
    )
    return " ".join(f"--{name}" for name in dict.fromkeys((*names, *COMMON_FLAGS, "help")))


def _completion(given: Given) -> int:
    if given["shell"] not in _SHELLS:
        raise Refused('name the shell, bash or zsh, as in `eval "$(psboot completion bash)"`.')
    verbs = []
    for name in VERBS:
        verb: Verb = importlib.import_module(f"psboot.cli.verbs.{name}").VERB
        options = options_of(Options) if verb.launches else verb.options
        choices = " ".join(_SHELLS) if verb is VERB else _flags(options)
        verbs.append(f"        {name}) choices='{choices}' runs={1 if verb.takes_run else ''} ;;")
    values = (
        f"    --{name}) choices='{' '.join(choices)}' ;;"
        for name, choices in {**CHOICES, "state": STATES}.items()
    )
    parts = {
        "@VALUES@": "\n".join(values),
        "@VERBS@": "\n".join(verbs),
        "@FLAGS@": _flags(options_of(Options)),
        "@NAMES@": " ".join(VERBS),
    }
    script = _CANDIDATES + _SHELLS[given["shell"]]
    for mark, text in parts.items():
        script = script.replace(mark, text)
    print(script.strip())
    return 0


VERB = Verb(
    "completion",
    "Print a completion script for bash or zsh.",
    _completion,
    takes_run=False,
    word="shell",
)
