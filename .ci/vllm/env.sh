# Source this before running the test build of vLLM: on the CPU, on loopback alone, and with no usage reports.
export VLLM_TARGET_DEVICE=cpu
export VLLM_CPU_OMP_THREADS_BIND=nobind
export VLLM_HOST_IP=127.0.0.1
export GLOO_SOCKET_IFNAME=lo
export VLLM_NO_USAGE_STATS=1
export DO_NOT_TRACK=1
export HF_HUB_DISABLE_TELEMETRY=1
export TORCH_COMPILE_DISABLE=1 # even in eager mode it would compile one small function, for half a minute
