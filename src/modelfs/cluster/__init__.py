"""One command on many hosts, over OpenSSH or Slurm, as a cluster file describes them."""
