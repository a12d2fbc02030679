# accelerate launch --config_file examples/configs/ulysses.yaml --num_processes 8 -m algos.sft ...
# ZeRO-3 over all ranks, of which each two share their sequences. The same section works in fsdp2.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
parallelism_config:
  parallelism_config_sp_size: 2
mixed_precision: bf16
num_machines: 1
num_processes: 8
