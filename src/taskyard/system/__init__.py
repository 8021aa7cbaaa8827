"""What Taskyard keeps on this machine, and what it reads of this process."""
