import os

# Wherever vLLM is installed, it reports nothing and stays on this machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
