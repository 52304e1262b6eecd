"""What a process needs from its machine: devices, memory, ranks, signals, threads and sockets."""
