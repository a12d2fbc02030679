"""What the Rollouts on vLLM and SGLang servers share."""
