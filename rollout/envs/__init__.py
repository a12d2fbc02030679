"""Episodes: the policy takes turns with an environment, or with tools."""
