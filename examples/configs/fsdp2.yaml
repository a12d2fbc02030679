# accelerate launch --config_file examples/configs/fsdp2.yaml --num_processes 8 -m algos.dpo ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
mixed_precision: bf16
num_machines: 1
num_processes: 8
