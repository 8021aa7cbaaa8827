"""What a runner takes over from its client, as a forked process would inherit it from its parent.

The client captures a `Setup` at an executor's first call, and a runner adopts it before it runs any of its calls.
"""
