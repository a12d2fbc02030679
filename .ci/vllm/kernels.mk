# vLLM's AVX2 kernels, without oneDNN and libnuma. Its linear layers then use torch's, and keep plain weights.
KERNELS := activation cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu layernorm mamba_cpu mla_decode \
	pos_encoding sampling_kernels sgl-kernels/fla spec_decode_utils torch_bindings utils
TORCH := $(SITE)/torch
FLAGS := -std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c -DNDEBUG -DPy_LIMITED_API=3 -DVLLM_CPU_EXTENSION \
	-DVLLM_NUMA_DISABLED -Icsrc -I$(TORCH)/include -I$(TORCH)/include/torch/csrc/api/include \
	-I$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

$(SITE)/vllm/_C_AVX2.abi3.so: $(KERNELS:%=csrc/cpu/%.o)
	g++ -shared -fopenmp $^ -L$(TORCH)/lib -lc10 -ltorch -ltorch_cpu -o $@

%.o: %.cpp shared.h.gch | dispatch
	g++ $(FLAGS) -include shared.h -c $< -o $@

shared.h.gch:
	echo '#include <torch/all.h>' > shared.h
	g++ $(FLAGS) -x c++-header shared.h -o $@

dispatch:
	cd csrc/cpu && $(PYTHON) generate_cpu_attn_dispatch.py
	touch $@
