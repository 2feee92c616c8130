"""The list of cases, and verifying, timing and inspecting them. Private: use the `kinetrope` command."""
