# python -m algos.dpo --config examples/recipes/preferences_lora.yaml
# For one GPU. The tests run it with a tiny model; it has not been run at this size, so its settings are not tuned.
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: trl-lib/ultrafeedback_binarized
skip_bad_rows: true
prompts_per_step: 64
lora_r: 16
learning_rate: 5.0e-6 # an adapter needs about ten times the rate of a full model
warmup_steps: 0.1
num_train_epochs: 1
eval_steps: 200
