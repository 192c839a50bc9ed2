"""From a plan to a running kernel: code objects, their cache, and the custom call's encoding."""
