# python -m algos.remax --config examples/recipes/gsm8k_remax.yaml
# For one GPU. The tests run it with a tiny model; it has not been run at this size, so its settings are not tuned.
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: openai/gsm8k
dataset_config: main
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward_funcs: [accuracy]
num_generations: 3 # and a greedy one
num_generations_eval: 1
max_completion_length: 512
prompts_per_step: 32
learning_rate: 2.0e-6
max_steps: 400
eval_steps: 100
