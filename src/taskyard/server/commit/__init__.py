"""The commit loop, through which every change passes."""
