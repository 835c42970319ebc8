"""What runs are measured against, and when: the divergence check and the exact errors."""
