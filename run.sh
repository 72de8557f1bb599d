#!/usr/bin/env bash
# ./run.sh                   set up, then the whole pipeline on the smithy, into runs/smithy
# ./run.sh RECIPE [flags]    On a CPU: smithy, alfworld-cpu, webshop-cpu, search-cpu, curator, selfplay.
#                            On one 24 GB card: alfworld-lora.
#                            On 8 GPUs, with the papers' settings: alfworld, webshop, search, reasoning (SkillForge),
#                            curator-alfworld, curator-webshop, curator-reasoning (SkillOS), selfplay-search (SESA)
# ./run.sh RECIPE --ablate   one cold start, then variants over several seeds; see ablate.py
# ./run.sh RECIPE --check    a few minutes that prove sample, sleep, update, sync and resume on this machine
# ./run.sh setup [RECIPE]    only fetch packages, model and data, for a machine that then runs offline
# ./run.sh test              set up, then linter, type checker and tests
#
# Shared flags go to every stage, a stage's own to that stage, and the rest to training.
# Written for the bash 3.2 of macOS, where `set -u` would refuse an empty array.
set -eo pipefail
root=$(cd "$(dirname "$0")" && pwd)
bin=$root/.venv/bin
py=${SKILLFORGE_PYTHON:-$bin/python} # `skillforge run` names its own, and then nothing is set up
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
      warm=(--env-options warm_up=drills --expert-episodes 1000 --epochs 1 --episodes-per-step 2 --lr 2e-4)
      pre=(--episodes 48 --max-turns 25 --temperature 0.4)
      sft=(--epochs 1 --lr 5e-6 --episodes-per-step 8)
      grpo=(--steps 10 --tasks-per-step 4 --group-size 4 --lr 3e-6 --max-turns 25 --valid-every 0 --forge-every 5)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 3)
      evaluate=(--temperature 0.4 --max-turns 50 --repeats 3 --batch-size 144)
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
      warm=(--expert-episodes 100 --epochs 1 --episodes-per-step 1 --lr 2e-4)
      learn=(--micro-batch-tokens 1536)
      pre=(--episodes 32 --temperature 0.7)
      sft=(--epochs 1 --lr 2e-5 --episodes-per-step 4)
      grpo=(--steps 2 --tasks-per-step 2 --group-size 4 --lr 5e-6 --valid-every 0 --forge-every 2)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 2 --max-mutations 2)
      evaluate=(--temperature 0.4 --limit 30)
      ;;
    search-cpu)
      model=$small
      all=(--env search --history all --no-think --top-k 2 --max-reply-tokens 48 --max-turns 3 --batch-size 32)
      warm=(--expert-episodes 120 --epochs 1 --episodes-per-step 1 --lr 2e-4)
      learn=(--micro-batch-tokens 1536)
      pre=(--episodes 48 --temperature 0.7)
      sft=(--epochs 1 --lr 2e-5 --episodes-per-step 4)
      grpo=(--steps 2 --tasks-per-step 4 --group-size 4 --lr 5e-6 --valid-every 0 --forge-every 2)
      grpo+=(--teacher "$small" --teacher-tokens 40 --max-failures 2 --max-mutations 2)
      evaluate=(--temperature 0 --limit 50)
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
    curator)
      model=$small method=curator
      all=(--env smithy --history all --no-think --no-show-actions --top-k 4 --max-reply-tokens 8)
      learn=(--micro-batch-tokens 1536)
      warm=(--expert-episodes 2000 --epochs 1 --episodes-per-step 8 --lr 2e-4)
      worlds=(--env-options worlds=8)
      format=(--role curator --expert-episodes 400 --epochs 1 --episodes-per-step 4 --lr 3e-4)
      grpo=(--steps 20 --tasks-per-step 2 --stream-length 4 --lr 2e-5 --kl 0 --curator-tokens 144)
      grpo+=(--judge "$small" --judge-tokens 3)
      evaluate=(--stream-per-type --outcome true --curator-tokens 144)
      ;;
    curator-alfworld | curator-webshop | curator-reasoning)
      model=Qwen/Qwen3-8B gpus=8 method=curator
      all=(--env "${1#curator-}" --history 3 --top-k 5 --gpu-memory 0.4)
      learn=(--micro-batch-tokens 20480)
      case $1 in
        *alfworld) all+=(--max-turns 30) evaluate=(--split valid_seen) ;;
        *webshop) all+=(--max-turns 30) grpo=(--steps 50) ;;
        *reasoning) all+=(--max-reply-tokens 4096) grpo=(--steps 100 --groups tags --stream-length 12) ;;
      esac
      ;;
    selfplay)
      model=$small method=selfplay
      all=(--env search --env-options passages=2 --history all --no-think --top-k 2 --max-reply-tokens 40 --max-turns 3)
      learn=(--micro-batch-tokens 1536)
      warm=(--role selfplay --expert-episodes 600 --epochs 1 --episodes-per-step 3 --lr 2e-4)
      grpo=(--steps 30 --tasks-per-step 10 --questions-per-target 2 --max-hops 2 --solver-tasks 10)
      grpo+=(--lr 1e-5 --kl 0 --invalid-penalty 0.3 --enforce-hops)
      grpo+=(--distil-every 5 --min-queued 4 --max-distilled 6 --teacher "$small" --teacher-tokens 40)
      evaluate=(--temperature 0)
      ;;
    selfplay-search)
      model=Qwen/Qwen3-4B gpus=8 method=selfplay
      all=(--env search --history all --top-k 3 --max-turns 10 --max-prompt-tokens 8192)
      all+=(--embedder intfloat/e5-base-v2)
      learn=(--micro-batch-tokens 16384)
      evaluate=(--temperature 0)
      ;;
    *) fail "there is no recipe '$1': ./run.sh --help lists them" ;;
  esac
}

fail() { echo "error: $*" >&2; exit 1; }

usage() { sed -n '2,12s/^# \{0,1\}//p' "$0"; exit; }

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

install() {
  [ -z "$SKILLFORGE_PYTHON" ] || return 0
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
      --executor) executor=${flag[1]:?--executor needs a model or a URL} ;;
      --curator | --curator-model) rival+=("${flag[@]}") ;;
      --api-model | --curator-tokens | --curator-prompt-tokens) grpo+=("${flag[@]}") evaluate+=("${flag[@]}") ;;
      --data | --env-options) data+=("${flag[@]}") ;;
      --resume) resume=(--resume) ;;
      --check) action=check ;;
      --ablate) ablate=1 ;;
      --dry-run) action=dry-run ;;
      --help) usage ;;
      --env | --seed | --sampler | --device | --precision | --batch-size | --gpu-memory | --load-in-4bit | --history | \
        --think | --no-think | --show-actions | --no-show-actions | --prompt | --top-k | --max-turns | \
        --max-prompt-tokens | --max-reply-tokens | --concurrency | --embedder) shared+=("${flag[@]}") ;;
      --lora-rank | --adam-8bit | --micro-batch-tokens | --recompute | --no-pack | --tensorboard) learn+=("${flag[@]}") ;;
      --expert-episodes) warm+=("${flag[@]}") format+=("${flag[@]}") ;;
      --episodes | --max-pre-retired | --significance | --pre-retire-*) pre+=("${flag[@]}") ;;
      --epochs | --episodes-per-step) sft+=("${flag[@]}") ;;
      --split | --limit | --repeats | --orders | --outcome) evaluate+=("${flag[@]}") ;;
      *) grpo+=("${flag[@]}") ;;
    esac
  done
}

# stage FOLDER SCRIPT [flags]: echo the command and run it. A signal is passed on, and the stage is given time to save.
stage() {
  local folder=$1 script=("$2") launcher=(python) module=() child status=0 stopped=
  shift 2
  [ "${script[0]}" != forge.py ] || script+=(pre-retire)
  [ "$gpus" -le 1 ] || launcher=(torchrun --nproc-per-node "$gpus" --shutdown-timeout 1800) module=(-m torch.distributed.run)
  set -- "${script[@]:1}" "${all[@]}" "$@" "${data[@]}" "${shared[@]}" "${last[@]}" "${resume[@]}" --out "$out/$folder"
  printf '\n$ %s %s%s\n' "${launcher[*]}" "${script[0]}" "$(printf ' %q' "$@")"
  "$py" "${module[@]}" "${launcher[@]:1}" "$root/${script[0]}" "$@" &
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
  if [ ${#resume[@]} = 0 ] && ls -A "$out" 2>/dev/null | grep -Eqv '^\.?almanac'; then
    fail "--out $out is not empty: name a new folder, or add --resume to go on with it"
  fi
  check_gpus
  "check_$method"
}

dry() { gpus=1 stage dry-run "$1" --model "$model" "${@:2}" --dry-run >/dev/null; }

finish() {
  "$py" "$root/report.py" "$out"
  [ $# = 0 ] || PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$py" -m skillforge.summary "$out" "$@"
  echo "Finished in $((SECONDS / 60)) min $((SECONDS % 60)) s."
}

check_forge() {
  dry evaluate.py "${skills[@]}" "${evaluate[@]}"
  dry forge.py "${skills[@]}" "${pre[@]}"
  dry train_sft.py "${skills[@]}" --from "$out/pre-retire" "${learn[@]}" "${sft[@]}"
  dry "$trainer" "${skills[@]}" "${learn[@]}" "${grpo[@]}"
}

run_forge() {
  local rows=(sft grpo)
  if [ ${#warm[@]} -gt 0 ]; then
    stage warm-up train_sft.py --model "$model" "${skills[@]}" "${learn[@]}" "${warm[@]}"
    model=$out/warm-up skills=() rows=(warm-up sft grpo)
  fi
  stage pre-retire forge.py --model "$model" "${skills[@]}" "${pre[@]}"
  stage sft train_sft.py --model "$model" --from "$out/pre-retire" "${learn[@]}" "${sft[@]}"
  if [ -n "$ablate" ]; then
    gpus=1 stage ablation ablate.py --model "$out/sft" "${learn[@]}" "${grpo[@]}"
    "$py" "$root/report.py" "$out/ablation"
    return
  fi
  stage grpo train_grpo.py --model "$out/sft" "${learn[@]}" "${grpo[@]}"
  for row in "${rows[@]}"; do
    stage "test-$row" evaluate.py --model "$out/$row" "${evaluate[@]}"
  done
  finish "${rows[@]}"
  echo "The skills: forge.py show $out/grpo"
}

check_curator() {
  dry evaluate.py --memory curator "${worlds[@]}" "${rival[@]}" --model "${executor:-$model}" "${evaluate[@]}"
  dry train_curator.py --executor "${executor:-$model}" "${worlds[@]}" "${skills[@]}" "${learn[@]}" "${grpo[@]}"
}

stream() { stage "test-$1" evaluate.py --model "$executor" "${worlds[@]}" "${evaluate[@]}" --memory "${@:2}"; rows+=("$1"); }

run_curator() {
  local rows=() start=$model before=untrained
  if [ ${#worlds[@]} -gt 0 ]; then # a small model has to learn to follow skills, and to write calls
    [ -n "$executor" ] || stage executor train_sft.py --model "$model" "${learn[@]}" "${warm[@]}"
    stage warm-up train_sft.py --model "$model" "${worlds[@]}" "${learn[@]}" "${format[@]}"
    executor=${executor:-$out/executor} start=$out/warm-up before=warm-up
  fi
  executor=${executor:-$model}
  stage curator train_curator.py --model "$start" --executor "$executor" "${worlds[@]}" "${learn[@]}" "${grpo[@]}"
  stream no-memory none
  stream reasoningbank reasoningbank --curator "$model"
  stream memp memp --curator "$model"
  stream untrained curator --curator "$model"
  [ ${#rival[@]} = 0 ] || stream chat-model curator "${rival[@]}"
  [ $before = untrained ] || stream warm-up curator --curator "$start"
  stream curator curator --curator "$out/curator"
  finish "${rows[@]}" curator:no-memory curator:$before
}

check_selfplay() {
  if [ ${#warm[@]} -gt 0 ]; then
    "$py" "$root/envs.py" almanac --edition warm-up --out "$out/.almanac-warm-up" # hidden from a --data that holds --out
    case " ${data[*]} " in *" --data "*) ;; *)
      "$py" "$root/envs.py" almanac --out "$out/almanac"
      data+=(--data "$out/almanac")
      grpo=(--targets "$out/almanac/targets.txt" "${grpo[@]}") # no test question has one of these as its answer
      ;;
    esac
  fi
  dry train_selfplay.py "${skills[@]}" "${learn[@]}" "${grpo[@]}"
  local complaint
  complaint=$(dry evaluate.py "${evaluate[@]}" 2>&1) || case $complaint in
    *"there are no questions"*) unlabelled=1 ;;
    *) fail "${complaint#error: }" ;;
  esac
}

run_selfplay() {
  local last=()
  if [ ${#warm[@]} -gt 0 ]; then
    local own=("${data[@]}")
    data=(--data "$out/.almanac-warm-up")
    stage warm-up train_sft.py --model "$model" "${skills[@]}" "${learn[@]}" "${warm[@]}"
    model=$out/warm-up data=("${own[@]}")
  fi
  stage sesa train_selfplay.py --model "$model" "${skills[@]}" "${learn[@]}" "${grpo[@]}"
  if [ -n "$unlabelled" ]; then
    echo "--data has no questions to evaluate on. Those that self-play wrote are in $out/sesa/questions.jsonl"
    finish
    return
  fi
  stage ssp train_selfplay.py --model "$model" "${learn[@]}" "${grpo[@]}" --ssp
  stage test-sesa-on evaluate.py --model "$out/sesa" "${evaluate[@]}"
  last=(--top-k 0)
  stage test-sesa-off evaluate.py --model "$out/sesa" "${evaluate[@]}"
  stage test-ssp evaluate.py --model "$out/ssp" "${evaluate[@]}"
  stage test-warm-start evaluate.py --model "$model" "${evaluate[@]}"
  finish warm-start ssp sesa-off sesa-on sesa-on:warm-start sesa-on:ssp sesa-on:sesa-off
}

fetch() {
  # By the calls that will load it, which also work through a mirror that lists no files.
  [ -d "$model" ] || "$py" -c 'import sys, transformers as t
t.AutoTokenizer.from_pretrained(sys.argv[1])
t.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="meta")' "$model"
  case $name in selfplay*) return ;; *alfworld*) "$py" "$root/envs.py" download alfworld "${data[@]}" ;; esac
  # Starting one task builds the benchmark's index, or says how to get its data.
  "$py" "$root/envs.py" play "${all[@]:0:2}" "${data[@]}" </dev/null >/dev/null
}

# glibc hands large blocks back to the system at once, and on a CPU a step then spends much of its time on page faults.
has_gpu || export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000}

action=pipeline name=smithy method=forge trainer=train_grpo.py gpus=1 out= ablate= executor= unlabelled=
worlds=() format=() rival=() last=()
all=() shared=() learn=() warm=() pre=() sft=() grpo=() evaluate=() skills=() data=() resume=()
case $1 in
  -h | --help) usage ;;
  test)
    [ -d "$root/tests" ] || fail "the tests are not installed with the package: run ./run.sh test in a checkout"
    install
    cd "$root"
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    "$bin/mypy"
    exec "$py" -m pytest --numprocesses 2 "${@:2}"
    ;;
  setup) action=setup; shift ;;
esac
case $1 in "" | --*) ;; *) name=$1; shift ;; esac
recipe "$name"
route "$@"
[ -n "$out" ] || out=runs/$name
if [ $method != forge ] && { [ -n "$ablate" ] || [ $action = check ]; }; then
  fail "--ablate and --check work with SkillForge's recipes, and $name is not one"
fi
[ -z "$ablate" ] || trainer=ablate.py grpo+=(--gpus "$gpus" --test-flags="${evaluate[*]}")
install
SECONDS=0
case $action in
  setup) fetch ;;
  check) check_gpus; out=$out-check-$$ stage check check.py --model "$model" "${skills[@]}" "${learn[@]}" "${grpo[@]}" ;;
  dry-run) check_flags ;;
  pipeline) check_flags; "run_$method" ;;
esac
