"""From a program, a source and a layout to a plan of memory and one fused loop."""
