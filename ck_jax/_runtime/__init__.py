"""From a plan to code objects and a custom call. May import `_plan`."""
