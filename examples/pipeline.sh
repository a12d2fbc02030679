#!/usr/bin/env bash
# examples/pipeline.sh [FOLDER]
# SFT, a reward model, GRPO on that reward, and an evaluation of each policy. It takes minutes on a CPU.
# MODEL, STEPS and PYTHON override the model, the steps of each stage, and the interpreter.
set -euo pipefail
out=${1:-runs/pipeline}
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
steps=${STEPS:-20}
python=${PYTHON:-python3}

evaluate() {
    "$python" -m algos.evaluate --model "$1" --dataset "$out/data/test.jsonl" --output_dir "$out/$2" \
        --reward_funcs accuracy regex_format --reward_weights 1 0 \
        --reward_kwargs '{"pattern": "\\d+ [-+] \\d+ = \\d+"}' \
        --num_generations 4 --pass_at 1 4 --max_completion_length 20
}

"$python" "$(dirname "$0")/pipeline_data.py" "$out/data"
evaluate "$model" evaluate-start

"$python" -m algos.sft --model "$model" --dataset "$out/data/demonstrations.jsonl" --output_dir "$out/sft" \
    --eval_fraction 0.1 --prompts_per_step 16 --learning_rate 5e-5 --max_steps "$steps"
evaluate "$out/sft" evaluate-sft

"$python" -m algos.reward_model --model "$out/sft" --dataset "$out/data/pairs.jsonl" --output_dir "$out/reward" \
    --eval_fraction 0.1 --prompts_per_step 16 --center_rewards_coefficient 0.01 --max_steps "$steps"

"$python" -m algos.grpo --model "$out/sft" --dataset "$out/data/questions.jsonl" --output_dir "$out/grpo" \
    --reward_funcs "$out/reward" --prompts_per_step 4 --max_completion_length 20 --learning_rate 1e-5 \
    --beta 0.04 --max_steps "$steps"
evaluate "$out/grpo" evaluate-grpo
