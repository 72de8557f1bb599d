#!/usr/bin/env bash
# ./run.sh                   set up, then the whole pipeline on the smithy, into runs/smithy
# ./run.sh RECIPE [flags]    on a CPU: smithy, alfworld-cpu, webshop-cpu, search-cpu. One 24 GB card: alfworld-lora.
#                            On 8 GPUs, with the paper's settings: alfworld, webshop, search, reasoning
# ./run.sh RECIPE --ablate   one cold start, then variants over several seeds; see ablate.py
# ./run.sh RECIPE --check    a few minutes that prove sample, sleep, update, sync and resume on this machine
# ./run.sh setup [RECIPE]    only fetch packages, model and data, for a machine that then runs offline
# ./run.sh test              set up, then linter, type checker and tests
#
# Shared flags go to every stage, a stage's own to that stage, and the rest to train_grpo.py.
# Written for the bash 3.2 of macOS, where `set -u` would refuse an empty array.
set -eo pipefail
root=$(cd "$(dirname "$0")" && pwd)
bin=$root/.venv/bin
small=HuggingFaceTB/SmolLM2-135M-Instruct

# Each recipe says how it departs from the scripts' defaults, which are the paper's settings.
recipe() {
  case $1 in
    smithy)
      model=$small
      all=(--env smithy --history all --no-think --no-show-actions --top-k 4 --max-reply-tokens 8)
      warm=(--expert-episodes 2000 --epochs 1 --episodes-per-step 8 --lr 2e-4)
      learn=(--micro-batch-tokens 1536)
      pre=(--episodes 240)
      grpo=(--steps 80 --tasks-per-step 8 --lr 2e-5 --valid-every 10 --teacher "$small" --teacher-tokens 40)
      ;;
    alfworld-cpu)
      model=$small
      all=(--env alfworld --history all --no-think --no-show-actions --top-k 4 --max-reply-tokens 16 --batch-size 48)
      warm=(--expert-episodes 600 --epochs 1 --episodes-per-step 3 --lr 3e-4)
      pre=(--episodes 100 --max-turns 25 --temperature 0.7)
      sft=(--epochs 1 --lr 2e-5 --episodes-per-step 8)
      grpo=(--steps 20 --tasks-per-step 4 --group-size 4 --lr 5e-6 --max-turns 20 --valid-every 10 --valid-limit 48)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 3)
      evaluate=(--temperature 0.4 --max-turns 50)
      ;;
    alfworld-lora)
      model=Qwen/Qwen2.5-3B-Instruct
      all=(--env alfworld --gpu-memory 0.55)
      learn=(--lora-rank 32)
      ;;
    alfworld)
      model=Qwen/Qwen2.5-7B-Instruct gpus=8
      all=(--env alfworld)
      learn=(--micro-batch-tokens 16384)
      ;;
    webshop-cpu)
      model=$small
      all=(--env webshop --history all --no-think --no-show-actions --top-k 2 --max-reply-tokens 72 --max-turns 6)
      all+=(--batch-size 16)
      warm=(--expert-episodes 160 --epochs 1 --episodes-per-step 1 --lr 2e-4)
      learn=(--micro-batch-tokens 1536)
      pre=(--episodes 32 --temperature 0.7)
      sft=(--epochs 1 --lr 2e-5 --episodes-per-step 4)
      grpo=(--steps 4 --tasks-per-step 2 --group-size 4 --lr 5e-6 --valid-every 0 --forge-every 2)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 2 --max-mutations 2)
      evaluate=(--temperature 0.4 --limit 50)
      ;;
    search-cpu)
      model=$small
      all=(--env search --history all --no-think --top-k 2 --max-reply-tokens 48 --max-turns 3 --batch-size 32)
      warm=(--expert-episodes 300 --epochs 1 --episodes-per-step 2 --lr 2e-4)
      learn=(--micro-batch-tokens 1536)
      pre=(--episodes 64 --temperature 0.7)
      sft=(--epochs 1 --lr 2e-5 --episodes-per-step 4)
      grpo=(--steps 6 --tasks-per-step 4 --group-size 4 --lr 5e-6 --valid-every 0 --forge-every 3)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 2 --max-mutations 2)
      evaluate=(--temperature 0 --limit 100)
      ;;
    webshop)
      model=Qwen/Qwen2.5-7B-Instruct gpus=8
      all=(--env webshop --max-prompt-tokens 6000 --max-reply-tokens 768)
      learn=(--micro-batch-tokens 16384)
      pre=(--episodes 450)
      grpo=(--cap 95)
      ;;
    search)
      model=Qwen/Qwen2.5-7B-Instruct gpus=8
      all=(--env search --max-prompt-tokens 5000 --max-reply-tokens 700)
      learn=(--micro-batch-tokens 16384)
      pre=(--episodes 400)
      grpo=(--cap 85 --valid-limit 500)
      ;;
    reasoning) # the SkillForge paper has no such run: the limit on replies is SkillOS's
      model=Qwen/Qwen2.5-7B-Instruct gpus=8
      all=(--env reasoning --max-reply-tokens 4096)
      learn=(--micro-batch-tokens 16384)
      grpo=(--valid-limit 500)
      ;;
    *) fail "there is no recipe '$1': ./run.sh --help lists them" ;;
  esac
}

fail() { echo "error: $*" >&2; exit 1; }

usage() { sed -n '2,10s/^# \{0,1\}//p' "$0"; exit; }

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

install() {
  local wanted python=${PYTHON:-python3}
  wanted=$(cksum <"$root/requirements.txt")
  if [ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "SkillForge needs Python 3.11 or later: install it, or name it with PYTHON=..."
    echo "Setting up $root/.venv. This happens once."
    "$python" -m venv "$root/.venv"
    "$bin/pip" install --quiet "$(grep ^torch== "$root/requirements.txt")"
    "$bin/pip" install --quiet -r "$root/requirements.txt"
    echo "$wanted" >"$root/.venv/installed"
  fi
  if has_gpu && [ ! -e "$bin/vllm" ]; then
    "$bin/pip" install --quiet -r "$root/requirements.txt" vllm==0.32.0 ||
      echo "warning: vLLM did not install, so sampling uses transformers" >&2
  fi
}

# Sort the user's flags by stage. They come after the recipe's, so they win.
route() {
  local flag
  while [ $# -gt 0 ]; do
    case $1 in
      --*=*) flag=("${1%%=*}" "${1#*=}"); shift ;;
      --*) flag=("$1"); shift; while [ $# -gt 0 ] && [ "${1#--}" = "$1" ]; do flag+=("$1"); shift; done ;;
      *) fail "'$1' is not a flag: write ./run.sh RECIPE --flag value" ;;
    esac
    case ${flag[0]//_/-} in
      --out) out=${flag[1]:?--out needs a folder} ;;
      --model) model=${flag[1]:?--model needs a name} ;;
      --gpus) gpus=${flag[1]:?--gpus needs a number} ;;
      --skills) skills=("${flag[@]}") ;;
      --data | --env-options) data+=("${flag[@]}") ;;
      --resume) resume=(--resume) ;;
      --check) action=check ;;
      --ablate) ablate=1 ;;
      --dry-run) action=dry-run ;;
      --help) usage ;;
      --env | --seed | --sampler | --device | --precision | --batch-size | --gpu-memory | --load-in-4bit | --history | \
        --think | --no-think | --show-actions | --no-show-actions | --prompt | --top-k | --max-turns | \
        --max-prompt-tokens | --max-reply-tokens | --concurrency) shared+=("${flag[@]}") ;;
      --lora-rank | --adam-8bit | --micro-batch-tokens | --recompute | --no-pack | --tensorboard) learn+=("${flag[@]}") ;;
      --expert-episodes) warm+=("${flag[@]}") ;;
      --episodes | --max-pre-retired | --significance | --pre-retire-*) pre+=("${flag[@]}") ;;
      --epochs | --episodes-per-step) sft+=("${flag[@]}") ;;
      --split | --limit) evaluate+=("${flag[@]}") ;;
      *) grpo+=("${flag[@]}") ;;
    esac
  done
}

# stage FOLDER SCRIPT [flags]: echo the command and run it. A signal is passed on, and the stage is given time to save.
stage() {
  local folder=$1 script=("$2") launcher=(python) child status=0 stopped=
  shift 2
  [ "${script[0]}" != forge.py ] || script+=(pre-retire)
  [ "$gpus" -le 1 ] || launcher=(torchrun --nproc-per-node "$gpus" --shutdown-timeout 1800)
  set -- "${script[@]:1}" "${all[@]}" "$@" "${data[@]}" "${shared[@]}" "${resume[@]}" --out "$out/$folder"
  printf '\n$ %s %s%s\n' "${launcher[*]}" "${script[0]}" "$(printf ' %q' "$@")"
  "$bin/${launcher[0]}" "${launcher[@]:1}" "$root/${script[0]}" "$@" &
  child=$!
  trap 'stopped=143; kill -TERM $child 2>/dev/null || true' TERM INT
  wait $child || status=$?
  if [ -n "$stopped" ]; then
    while kill -0 $child 2>/dev/null; do wait $child || true; done
    exit $stopped
  fi
  trap - TERM INT
  return $status
}

check_gpus() {
  [ "$gpus" -gt 1 ] || return 0
  case " ${learn[*]} " in *" --adam-8bit "*) fail "--adam-8bit does not work on $gpus ranks: drop it, or use --gpus 1" ;; esac
  case " ${shared[*]} " in *" --device cpu "*) return 0 ;; esac
  local found
  found=$(nvidia-smi -L 2>/dev/null | grep -c ^GPU || true)
  [ "$found" -ge "$gpus" ] || fail "this needs $gpus GPUs and finds $found: use --gpus N, alfworld-lora or alfworld-cpu"
}

# Each script checks its flags, data and teacher now, and not an hour from now.
check_flags() {
  if [ ${#resume[@]} = 0 ] && [ -n "$(ls -A "$out" 2>/dev/null)" ]; then
    fail "--out $out is not empty: name a new folder, or add --resume to go on with it"
  fi
  check_gpus
  local start=(--model "$model" "${skills[@]}" --dry-run)
  gpus=1 stage dry-run evaluate.py "${start[@]}" "${evaluate[@]}" >/dev/null
  gpus=1 stage dry-run forge.py "${start[@]}" "${pre[@]}" >/dev/null
  gpus=1 stage dry-run train_sft.py "${start[@]}" --from "$out/pre-retire" "${learn[@]}" "${sft[@]}" >/dev/null
  gpus=1 stage dry-run "$trainer" "${start[@]}" "${learn[@]}" "${grpo[@]}" >/dev/null
}

pipeline() {
  local rows=(sft grpo)
  if [ ${#warm[@]} -gt 0 ]; then
    stage warm-up train_sft.py --model "$model" "${skills[@]}" "${learn[@]}" "${warm[@]}"
    model=$out/warm-up skills=() rows=(warm-up sft grpo)
  fi
  stage pre-retire forge.py --model "$model" "${skills[@]}" "${pre[@]}"
  stage sft train_sft.py --model "$model" --from "$out/pre-retire" "${learn[@]}" "${sft[@]}"
  if [ -n "$ablate" ]; then
    gpus=1 stage ablation ablate.py --model "$out/sft" "${learn[@]}" "${grpo[@]}"
    return
  fi
  stage grpo train_grpo.py --model "$out/sft" "${learn[@]}" "${grpo[@]}"
  for row in "${rows[@]}"; do
    stage "test-$row" evaluate.py --model "$out/$row" "${evaluate[@]}"
  done
  "$bin/python" "$root/report.py" "$out"
  PYTHONPATH=$root "$bin/python" -m skillforge.summary "$out" "${rows[@]}"
  echo "Finished in $((SECONDS / 60)) min $((SECONDS % 60)) s. The skills: python forge.py show $out/grpo"
}

fetch() {
  # By the calls that will load it, which also work through a mirror that lists no files.
  [ -d "$model" ] || "$bin/python" -c 'import sys, transformers as t
t.AutoTokenizer.from_pretrained(sys.argv[1])
t.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="meta")' "$model"
  case $name in alfworld*) "$bin/python" "$root/envs.py" download alfworld "${data[@]}" ;; esac
  # Starting one task builds the benchmark's index, or says how to get its data.
  "$bin/python" "$root/envs.py" play "${all[@]:0:2}" "${data[@]}" </dev/null >/dev/null
}

# glibc hands large blocks back to the system at once, and on a CPU a step then spends much of its time on page faults.
has_gpu || export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000}

action=pipeline name=smithy gpus=1 out= ablate= trainer=train_grpo.py
all=() shared=() learn=() warm=() pre=() sft=() grpo=() evaluate=() skills=() data=() resume=()
case $1 in
  -h | --help) usage ;;
  test)
    install
    cd "$root"
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    "$bin/mypy"
    exec "$bin/python" -m pytest "${@:2}"
    ;;
  setup) action=setup; shift ;;
esac
case $1 in "" | --*) ;; *) name=$1; shift ;; esac
recipe "$name"
route "$@"
[ -n "$out" ] || out=runs/$name
[ -z "$ablate" ] || trainer=ablate.py grpo+=(--gpus "$gpus" --test-flags="${evaluate[*]}")
install
SECONDS=0
case $action in
  setup) fetch ;;
  check) check_gpus; out=$out-check-$$ stage check check.py --model "$model" "${skills[@]}" "${learn[@]}" "${grpo[@]}" ;;
  dry-run) check_flags ;;
  pipeline) check_flags; pipeline ;;
esac
