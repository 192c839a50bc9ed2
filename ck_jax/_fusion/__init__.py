"""From a JAX function to a flat program, and from that to C++. Imports no other subpackage."""
